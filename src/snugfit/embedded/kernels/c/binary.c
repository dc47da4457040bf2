/* Ops on two operands, item by item. The result of a line has no gaps, and an operand's items
   either follow one another too, or are all one. */

#include "lanes.c"
#include "lines.c"

#define SF_OPERAND(load, from, step, left) \
  (SF_HELIUM && !(step) ? sf_splat(*(from)) : load(from, left))

/* Defines an op on integers with scales. Its `formula` is of its params and of two vectors. */
#define SF_SCALED(name, formula, params_type, type, load, store, b_type, b_load)          \
  SF_FUNCTION void name(const sf_line *line, const void *params) {                        \
    const params_type p = *(const params_type *)params; /* No store can change a copy. */ \
    const uint8_t *as = (const uint8_t *)line->a, *bs = (const uint8_t *)line->b;         \
    const int32_t a_step = line->a_step * SF_INTS, b_step = line->b_step * SF_INTS;       \
    type *out = (type *)line->out;                                                        \
    for (int32_t left = line->count;; as += a_step, bs += b_step, out += SF_INTS) {       \
      const sf_ints a = SF_OPERAND(load, (const type *)as, a_step, left);                 \
      const sf_ints b = SF_OPERAND(b_load, (const b_type *)bs, b_step, left);             \
      store(out, sf_clamp_ints(formula(&p, a, b), p.low, p.high), left);                  \
      if ((left -= SF_INTS) <= 0) break;                                                  \
    }                                                                                     \
  }

#define SF_SCALED_S8(name, formula, params_type) \
  SF_SCALED(name, formula, params_type, int8_t, sf_load_s8, sf_store_s8, int8_t, sf_load_s8)

#define SF_SCALED_S16(name, formula, params_type) \
  SF_SCALED(name, formula, params_type, int16_t, sf_load_s16, sf_store_s16, int16_t, sf_load_s16)

/* A factor is a multiplier and a shift. */
SF_INLINE sf_ints sf_times_factor(sf_ints x, const int32_t *factor) {
  return sf_rescale_ints(x, sf_splat(factor[0]), sf_splat(factor[1]));
}

/* A term is multiplied by `unit`, a power of two, before it is rescaled. */
typedef struct {
  int32_t a_factor[2], b_factor[2], factor[2];
  int32_t a_zero, b_zero, unit, sign, zero, low, high;
} sf_sum_params;

SF_INLINE sf_ints sf_scaled_sum(const sf_sum_params *p, sf_ints a, sf_ints b) {
  a = sf_times_factor((a - p->a_zero) * p->unit, p->a_factor);
  b = sf_times_factor((b - p->b_zero) * p->unit, p->b_factor);
  return sf_times_factor(sf_add_product(a, b, p->sign), p->factor) + p->zero;
}

SF_SCALED_S8(sf_add_s8, sf_scaled_sum, sf_sum_params)

SF_SCALED_S16(sf_add_s16, sf_scaled_sum, sf_sum_params)

/* (a * a_slope + b * b_slope + bias) / 2^shift. Each of the three is a whole number and a fraction
   in 15 bits. */
typedef struct {
  int32_t a_slope[2], b_slope[2], bias[2], shift, low, high;
} sf_linear_params;

SF_INLINE sf_ints sf_linear(const sf_linear_params *p, sf_ints a, sf_ints b) {
  sf_ints y = sf_add_product(sf_splat(p->bias[1]), a, p->a_slope[1]);
  y = (sf_add_product(y, b, p->b_slope[1]) >> 15) + p->bias[0];
  return sf_add_product(sf_add_product(y, a, p->a_slope[0]), b, p->b_slope[0]) >> p->shift;
}

SF_SCALED_S8(sf_linear_s8, sf_linear, sf_linear_params)

/* `kept` is the factor for an item that PRELU does not multiply. */
typedef struct {
  int32_t factor[2], kept[2], a_zero, b_zero, zero, low, high;
} sf_product_params;

SF_INLINE sf_ints sf_scaled_product(const sf_product_params *p, sf_ints a, sf_ints b) {
  const sf_ints product = (a - p->a_zero) * (b - p->b_zero);
  return sf_add_ints(sf_times_factor(product, p->factor), sf_splat(p->zero));
}

SF_SCALED_S8(sf_mul_s8, sf_scaled_product, sf_product_params)

SF_SCALED_S16(sf_mul_s16, sf_scaled_product, sf_product_params)

/* An item is rescaled in both ways where there are vectors, and one of the two gives 0. */
SF_INLINE sf_ints sf_scaled_prelu(const sf_product_params *p, sf_ints a, sf_ints slope) {
  const sf_ints x = a - p->a_zero;
#if SF_HELIUM
  const sf_ints below = sf_min_ints(x, sf_splat(0));
  const sf_ints y = sf_times_factor(x - below, p->kept) +
                    sf_times_factor(below * (slope - p->b_zero), p->factor);
#else
  const sf_ints y = x < 0 ? sf_times_factor(x * (slope - p->b_zero), p->factor)
                          : sf_times_factor(x, p->kept);
#endif
  return sf_add_ints(y, sf_splat(p->zero));
}

SF_SCALED_S8(sf_prelu_s8, sf_scaled_prelu, sf_product_params)

SF_SCALED(sf_prelu_s16, sf_scaled_prelu, sf_product_params, int16_t, sf_load_s16, sf_store_s16,
          int8_t, sf_load_s8)

/* Defines an op that needs no scales: `formula` of `a` and `b`, within the two limits that its
   params are. */
#define SF_BINARY(name, type, formula)                                                \
  SF_FUNCTION void name(const sf_line *line, const void *params) {                    \
    const type low = ((const type *)params)[0], high = ((const type *)params)[1];     \
    const type *as = (const type *)line->a, *bs = (const type *)line->b;              \
    type *out = (type *)line->out;                                                    \
    const int32_t a_step = line->a_step / (int32_t)sizeof(type);                      \
    const int32_t b_step = line->b_step / (int32_t)sizeof(type), count = line->count; \
    for (int32_t i = 0; i < count; i++) {                                             \
      const type a = as[i * a_step], b = bs[i * b_step], y = (type)(formula);         \
      out[i] = y < low ? low : y > high ? high : y;                                   \
    }                                                                                 \
  }

SF_BINARY(sf_add_f32, float, a + b)

SF_BINARY(sf_sub_f32, float, a - b)

SF_BINARY(sf_mul_f32, float, a * b)

SF_BINARY(sf_prelu_f32, float, a >= 0 ? a : a * b)

SF_BINARY(sf_maximum_f32, float, a > b ? a : b)

SF_BINARY(sf_minimum_f32, float, a < b ? a : b)

SF_BINARY(sf_add_s32, int32_t, (uint32_t)a + (uint32_t)b)

SF_BINARY(sf_sub_s32, int32_t, (uint32_t)a - (uint32_t)b)

SF_BINARY(sf_mul_s32, int32_t, (uint32_t)a * (uint32_t)b)

SF_BINARY(sf_maximum_s32, int32_t, a > b ? a : b)

SF_BINARY(sf_minimum_s32, int32_t, a < b ? a : b)

SF_BINARY(sf_maximum_s8, int8_t, a > b ? a : b)

SF_BINARY(sf_minimum_s8, int8_t, a < b ? a : b)

SF_BINARY(sf_maximum_s16, int16_t, a > b ? a : b)

SF_BINARY(sf_minimum_s16, int16_t, a < b ? a : b)
