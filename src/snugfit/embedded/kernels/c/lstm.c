/* The sequence LSTM. Its gates are in the order input, forget, candidate and output. */

#include "curves.c"
#include "dots.c"
#include "products.c"

/* Its input is `count` vectors of `depth` items. After each `run` of them comes the next of
   `batches` sequences. */
typedef struct {
  int32_t count, run, batches, depth, units;
} sf_sequences;

/* In float32, this many units are made at once. Their gates lie in four rows. */
#define SF_UNITS 4

/* Adds the products of `count` items with the weights of SF_UNITS units to their `bias`. */
SF_FUNCTION void sf_add_to_gates_f32(float *gates, const float *items, int32_t count,
                                     const float *weights, const float *bias) {
  float sums[4][SF_UNITS] = {{0}};
  for (int32_t i = 0; i < count; i++) {
    SF_UNROLL
    for (int32_t gate = 0; gate < 4; gate++, weights += SF_UNITS) {
      for (int32_t unit = 0; unit < SF_UNITS; unit++) sums[gate][unit] += items[i] * weights[unit];
    }
  }
  SF_UNROLL
  for (int32_t gate = 0; gate < 4; gate++, bias += SF_UNITS) {
    for (int32_t unit = 0; unit < SF_UNITS; unit++) sums[gate][unit] += bias[unit];
  }
  memcpy(gates, sums, sizeof sums);
}

/* exp(x) - 1 for |x| up to 80, to a few units in the last place, and with no call or branch. */
SF_INLINE float sf_expm1(float x) {
  const float shifted = x * 1.44269504f + 12582912.0f; /* Its last bits are k = round(x / ln 2). */
  uint32_t bits;
  float power;
  memcpy(&bits, &shifted, 4);
  const float k = (float)(int32_t)(bits - 0x4b400000u);
  const float r = x - k * 0.693359375f + k * 2.12194440e-4f; /* ln 2, in two parts */
  const float tail = 1.0f / 24 + r * (1.0f / 120 + r * (1.0f / 720 + r * (1.0f / 5040)));
  bits = (bits + 127) << 23;
  memcpy(&power, &bits, 4);
  return power * (r + r * r * (0.5f + r * (1.0f / 6 + r * tail))) + (power - 1);
}

/* Replaces SF_UNITS numbers by their tanh, or else by their logistic function. */
SF_FUNCTION void sf_squash(float *x, int32_t is_tanh) {
  const float slope = is_tanh ? -2.0f : -1.0f, odd = is_tanh ? -1.0f : 0.0f;
  for (int32_t i = 0; i < SF_UNITS; i++) x[i] = sf_clamp_f32(x[i] * slope, -80, 80);
  for (int32_t i = 0; i < SF_UNITS; i++) {
    const float e = sf_expm1(x[i]);
    x[i] = (odd * e + (1 + odd)) / (e + 2);
  }
}

SF_FUNCTION void sf_update_units_f32(float *y, float *cell, float *gates, int32_t units,
                                     float clip) {
  const float *input = gates, *forget = gates + SF_UNITS, *output = gates + 3 * SF_UNITS;
  float *candidate = gates + 2 * SF_UNITS;
  for (int32_t gate = 0; gate < 4; gate++) sf_squash(gates + gate * SF_UNITS, gate == 2);
  for (int32_t i = 0; i < units; i++) {
    cell[i] = sf_clamp_f32(forget[i] * cell[i] + input[i] * candidate[i], -clip, clip);
    candidate[i] = cell[i];
  }
  sf_squash(candidate, 1);
  for (int32_t i = 0; i < units; i++) y[i] = candidate[i] * output[i];
}

/* A step writes its results first, since each unit needs all of the hidden state from before. */
SF_FUNCTION void sf_lstm_f32(const sf_in *in, const sf_out *out, const sf_out *hiddens,
                             const sf_out *cells, const sf_sequences *shape, const float *weights,
                             const float *bias, const float *clip) {
  const int32_t depth = shape->depth, units = shape->units;
  for (int32_t n = 0; n < shape->count; n++) {
    const int32_t state = n / shape->run % shape->batches * units;
    const float *x = (const float *)sf_read(in, 0, 0) + n * depth;
    float *y = (float *)sf_write(out, 0, 0) + n * units;
    float *hidden = (float *)sf_write(hiddens, 0, 0) + state;
    float *cell = (float *)sf_write(cells, 0, 0) + state;
    for (int32_t unit = 0; unit < units; unit += SF_UNITS) {
      const float *own = weights + 4 * unit * (depth + units);
      float gates[4 * SF_UNITS];
      sf_add_to_gates_f32(gates, x, depth, own, bias + 4 * unit);
      sf_add_to_gates_f32(gates, hidden, units, own + 4 * SF_UNITS * depth, gates);
      sf_update_units_f32(y + unit, cell + unit, gates, sf_min(units - unit, SF_UNITS), *clip);
    }
    memcpy(hidden, y, 4 * (size_t)units);
  }
}

/* Each factor is a multiplier and a shift. The gates have four multipliers and four shifts for the
   input, and then for the hidden state. `cell * cell_times / 2^cell_bits` is the argument of
   sf_tanh_at. */
typedef struct {
  int32_t gates[16], update[2], hidden[2];
  int32_t item_bytes, zero, low, high, cell_times, cell_bits;
} sf_lstm_scales;

/* The products of a vector with the weights of all gates, which have a row each, or for int8 are
   laid out for products.c. A unit's four gates lie together. */
typedef struct {
  const void *items, *bias, *weights;
  const int32_t *factors;
  int32_t depth;
} sf_gate_terms;

/* Adds those to `count` gates from number `first` on, in steps of 2^-12. */
typedef void sf_gate_adder(int16_t *gates, int32_t first, int32_t count, const sf_gate_terms *it);

SF_INLINE sf_ints sf_saturate_ints(sf_ints x) {
#if SF_HELIUM
  return sf_clamp_ints(x, INT16_MIN, INT16_MAX);
#else
  return sf_saturate_s16(x);
#endif
}

SF_FUNCTION void sf_add_to_gates_s8(int16_t *gates, int32_t first, int32_t count,
                                    const sf_gate_terms *it) {
  int32_t totals[SF_DOTS];
  sf_filters layer;
  layer.stride = 4 * ((it->depth + 1) >> 1);
  const uint8_t *const weights = (const uint8_t *)it->weights + (first >> 1) * layer.stride;
  sf_tile tile = {&layer, weights, NULL, (const int32_t *)it->bias + first, totals, 0, 0, 1, count};
  sf_multiply_s8(&tile, 0, it->items, 0, it->depth);
  for (int32_t gate = 0; gate < 4; gate += SF_INTS) {
    const sf_ints multiplier = sf_load_s32(it->factors + gate, SF_INTS);
    const sf_ints shift = sf_load_s32(it->factors + 4 + gate, SF_INTS);
    for (int32_t i = gate; i < count; i += 4) {
      const sf_ints total = sf_load_s32(totals + i, SF_INTS);
      const sf_ints term = sf_saturate_ints(sf_rescale_ints(total, multiplier, shift));
      sf_store_s16(gates + i, sf_saturate_ints(sf_load_s16(gates + i, SF_INTS) + term), SF_INTS);
    }
  }
}

SF_FUNCTION void sf_add_to_gates_s16(int16_t *gates, int32_t first, int32_t count,
                                     const sf_gate_terms *it) {
  for (int32_t n = first; n < first + count; n += 4, gates += 4) {
    int64_t totals[4] = {0, 0, 0, 0};
    if (it->bias) memcpy(totals, (const int64_t *)it->bias + n, sizeof totals);
    for (int32_t at = 0; at < it->depth; at += 256) {
      int32_t sums[4] = {0, 0, 0, 0};
      sf_dot_rows(sums, 4, (const int16_t *)it->items + at, sf_min(it->depth - at, 256),
                  (const int8_t *)it->weights + n * it->depth + at, it->depth);
      for (int32_t gate = 0; gate < 4; gate++) totals[gate] += sums[gate];
    }
    for (int32_t gate = 0; gate < 4; gate++) {
      const int32_t *factor = it->factors + gate;
      const int32_t term = sf_saturate_s16(sf_rescale_wide(totals[gate], factor[0], factor[4]));
      gates[gate] = (int16_t)sf_saturate_s16(gates[gate] + term);
    }
  }
}

SF_FUNCTION void sf_squash_gates(int16_t *gates, int32_t count, const uint16_t *curve) {
  for (int32_t i = 0; i < count; i += 4) {
    SF_UNROLL
    for (int32_t gate = 0; gate < 4; gate++) {
      const int32_t x = 3 * (int32_t)gates[i + gate];
      gates[i + gate] = (int16_t)(gate == 2 ? sf_tanh_at(curve, x) : sf_logistic_at(curve, x));
    }
  }
}

SF_FUNCTION void sf_update_units(void *y, int16_t *cell, const int16_t *gates, int32_t units,
                                 const sf_lstm_scales *scales, const uint16_t *curve) {
  const int32_t half = (int32_t)1 << scales->cell_bits >> 1;
  for (int32_t unit = 0; unit < units; unit++, gates += 4) {
    const int32_t input = gates[0], forget = gates[1], candidate = gates[2], output = gates[3];
    const int32_t update = sf_rescale(input * candidate, scales->update[0], scales->update[1]);
    const int32_t kept = sf_shift_right((forget * cell[unit] + 1) >> 1, 14); /* rounded twice */
    const int32_t sum = sf_clamp(kept + sf_saturate_s16(update), scales->low, scales->high);
    const int32_t argument = (sum * scales->cell_times + half) >> scales->cell_bits;
    const int32_t shown = sf_tanh_at(curve, argument);
    const int32_t steps = sf_rescale(shown * output, scales->hidden[0], scales->hidden[1]);
    const int32_t hidden = sf_wrapping_add(steps, scales->zero);
    cell[unit] = (int16_t)sum;
    if (scales->item_bytes == 1) {
      ((int8_t *)y)[unit] = (int8_t)sf_clamp(hidden, INT8_MIN, INT8_MAX);
    } else {
      ((int16_t *)y)[unit] = (int16_t)sf_saturate_s16(hidden);
    }
  }
}

SF_FUNCTION void sf_lstm(const sf_in *in, const sf_out *out, const sf_out *hiddens,
                         const sf_out *cells, const sf_sequences *shape, const void *x_weights,
                         const void *hidden_weights, const void *bias,
                         const sf_lstm_scales *scales, const uint16_t *curve, sf_gate_adder *add) {
  const int32_t units = shape->units, bytes = scales->item_bytes;
  sf_gate_terms own = {NULL, bias, x_weights, scales->gates, shape->depth};
  /* In int8 the hidden state has a bias too, which takes care of its zero point. */
  const void *const second = bytes == 1 ? (const int32_t *)bias + 4 * units : NULL;
  sf_gate_terms recurrent = {NULL, second, hidden_weights, scales->gates + 8, units};
  for (int32_t n = 0; n < shape->count; n++) {
    const int32_t state = n / shape->run % shape->batches * units;
    uint8_t *y = (uint8_t *)sf_write(out, 0, 0) + n * units * bytes;
    uint8_t *hidden = (uint8_t *)sf_write(hiddens, 0, 0) + state * bytes;
    int16_t *cell = (int16_t *)sf_write(cells, 0, 0) + state;
    own.items = (const uint8_t *)sf_read(in, 0, 0) + n * shape->depth * bytes;
    recurrent.items = hidden;
    for (int32_t unit = 0; unit < units; unit += SF_DOTS / 4) {
      const int32_t first = 4 * unit, count = sf_min(4 * units - first, SF_DOTS);
      int16_t gates[SF_DOTS] = {0};
      add(gates, first, count, &own);
      add(gates, first, count, &recurrent);
      sf_squash_gates(gates, count, curve);
      sf_update_units(y + unit * bytes, cell + unit, gates, count / 4, scales, curve);
    }
    memcpy(hidden, y, (size_t)(units * bytes));
  }
}
