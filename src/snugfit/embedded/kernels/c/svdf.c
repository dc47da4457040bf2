/* SVDF. Each filter keeps its last `memory` features, oldest first, and weighs them by age. A unit
   adds up `rank` filters. */

#include "dots.c"

typedef struct {
  int32_t batches, depth, filters, memory, rank;
} sf_svdf_shape;

SF_FUNCTION void sf_svdf_f32(const sf_in *in, const sf_out *out, const sf_out *states,
                             const sf_svdf_shape *shape, const float *weights, const float *times,
                             const float *bias, const float *limits) {
  const int32_t depth = shape->depth, memory = shape->memory;
  const float *x = (const float *)sf_read(in, 0, 0);
  float *y = (float *)sf_write(out, 0, 0), *state = (float *)sf_write(states, 0, 0);
  for (int32_t batch = 0; batch < shape->batches; batch++, x += depth) {
    for (int32_t unit = 0, filter = 0; filter < shape->filters; unit++) {
      float sum = bias[unit];
      for (int32_t n = 0; n < shape->rank; n++, filter++, state += memory) {
        for (int32_t i = 1; i < memory; i++) state[i - 1] = state[i];
        state[memory - 1] = sf_dot_f32(weights + filter * depth, 1, x, 1, depth);
        sum += sf_dot_f32(times + filter * memory, 1, state, 1, memory);
      }
      *y++ = sf_clamp_f32(sum, limits[0], limits[1]);
    }
  }
}

/* Each factor is a multiplier and a shift. */
typedef struct {
  sf_dot_shape dots;
  int32_t feature[2], state_zero, factor[2], zero;
} sf_svdf_scales;

/* Adds a total of features to a filter's state, in place of the oldest. Returns the weighted sum of
   that state. */
typedef int32_t sf_svdf_filter(void *state, const void *times, int32_t memory, int32_t total,
                               const sf_svdf_scales *p);

/* As in TFLite Micro, a feature is clamped before its zero point is added. */
#define SF_SVDF_FILTER(name, type, load, store, low, high)                                        \
  SF_FUNCTION int32_t name(void *state, const void *times, int32_t memory, int32_t total,         \
                           const sf_svdf_scales *p) {                                             \
    const int32_t zero = p->state_zero, last = memory - 1;                                        \
    const int32_t feature = sf_clamp(sf_rescale(total, p->feature[0], p->feature[1]), low, high); \
    const type *const weights = (const type *)times, newest = (type)(feature + zero);             \
    type *const items = (type *)state;                                                            \
    sf_ints sums = sf_splat(0);                                                                   \
    int32_t lanes[SF_INTS], sum = (int32_t)weights[last] * (newest - zero);                       \
    for (int32_t i = 0; i < last; i += SF_INTS) {                                                 \
      const sf_ints x = load(items + i + 1, last - i);                                            \
      store(items + i, x, last - i);                                                              \
      sums = sf_add_ints(sums, (x - zero) * load(weights + i, last - i));                         \
    }                                                                                             \
    items[last] = newest;                                                                         \
    memcpy(lanes, &sums, sizeof lanes);                                                           \
    for (int32_t i = 0; i < SF_INTS; i++) sum = sf_wrapping_add(sum, lanes[i]);                   \
    return sum;                                                                                   \
  }

SF_SVDF_FILTER(sf_svdf_filter_s8, int8_t, sf_load_s8, sf_store_s8, INT8_MIN, INT8_MAX)

SF_SVDF_FILTER(sf_svdf_filter_s16, int16_t, sf_load_s16, sf_store_s16, INT16_MIN, INT16_MAX)

/* The state, and its weights, have items of `bytes`. */
SF_FUNCTION void sf_svdf_s8(const sf_in *in, const sf_out *out, const sf_out *states,
                            const sf_svdf_shape *shape, const int8_t *weights, const void *times,
                            const int32_t *bias, const sf_svdf_scales *p, int32_t bytes,
                            sf_svdf_filter *advance) {
  const int32_t depth = shape->depth, memory = shape->memory, step = memory * bytes;
  const int8_t *x = (const int8_t *)sf_read(in, 0, 0);
  int8_t *y = (int8_t *)sf_write(out, 0, 0);
  uint8_t *state = (uint8_t *)sf_write(states, 0, 0);
  int32_t totals[SF_DOTS];
  for (int32_t batch = 0; batch < shape->batches; batch++, x += depth) {
    for (int32_t unit = 0, filter = 0; filter < shape->filters; unit++) {
      int32_t sum = bias[unit];
      for (int32_t n = 0; n < shape->rank; n++, filter++, state += step) {
        const int32_t at = filter & (SF_DOTS - 1);
        if (!at) {
          const int32_t count = sf_min(shape->filters - filter, SF_DOTS);
          memset(totals, 0, sizeof totals);
          sf_dot_s8(totals, count, x, weights + filter * depth, &p->dots, sf_dot_rows);
        }
        const void *own = (const uint8_t *)times + filter * step;
        sum = sf_wrapping_add(sum, advance(state, own, memory, totals[at], p));
      }
      const int32_t steps = sf_rescale(sum, p->factor[0], p->factor[1]);
      *y++ = (int8_t)sf_clamp(sf_wrapping_add(steps, p->zero), INT8_MIN, INT8_MAX);
    }
  }
}
