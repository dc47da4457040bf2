/* SVDF. Each filter keeps its last `memory` features, oldest first, and weighs them by age. A unit
   adds up `rank` filters. */

#include "dots.c"

typedef struct {
  int32_t batches, depth, filters, memory, rank;
} sf_svdf_shape;

/* Drops the oldest feature of each filter. Its last place is then free. */
SF_INLINE void *sf_svdf_advance(const sf_out *states, const sf_svdf_shape *shape, int32_t bytes) {
  uint8_t *state = (uint8_t *)sf_write(states, 0, 0);
  const int32_t count = shape->batches * shape->filters * shape->memory;
  memmove(state, state + bytes, (size_t)((count - 1) * bytes));
  return state;
}

SF_FUNCTION void sf_svdf_f32(const sf_in *in, const sf_out *out, const sf_out *states,
                             const sf_svdf_shape *shape, const float *weights, const float *times,
                             const float *bias, const float *limits) {
  const int32_t depth = shape->depth, memory = shape->memory;
  const float *x = (const float *)sf_read(in, 0, 0);
  float *y = (float *)sf_write(out, 0, 0), *state = (float *)sf_svdf_advance(states, shape, 4);
  for (int32_t batch = 0; batch < shape->batches; batch++, x += depth) {
    for (int32_t unit = 0, filter = 0; filter < shape->filters; unit++) {
      float sum = bias[unit];
      for (int32_t n = 0; n < shape->rank; n++, filter++, state += memory) {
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

/* Defines it for int8 activations, and a `type` of the state and of its weights. As in TFLite
   Micro, a feature is clamped before its zero point is added. */
#define SF_SVDF(name, type, low, high)                                                           \
  SF_FUNCTION void name(const sf_in *in, const sf_out *out, const sf_out *states,                \
                        const sf_svdf_shape *shape, const int8_t *weights, const type *times,    \
                        const int32_t *bias, const sf_svdf_scales *p) {                          \
    const int32_t depth = shape->depth, memory = shape->memory, state_zero = p->state_zero;      \
    const int8_t *x = (const int8_t *)sf_read(in, 0, 0);                                         \
    int8_t *y = (int8_t *)sf_write(out, 0, 0);                                                   \
    type *state = (type *)sf_svdf_advance(states, shape, (int32_t)sizeof(type));                 \
    int32_t totals[SF_DOTS];                                                                     \
    for (int32_t batch = 0; batch < shape->batches; batch++, x += depth) {                       \
      for (int32_t unit = 0, filter = 0; filter < shape->filters; unit++) {                      \
        uint32_t sum = (uint32_t)bias[unit];                                                     \
        for (int32_t n = 0; n < shape->rank; n++, filter++, state += memory) {                   \
          const type *time = times + filter * memory;                                            \
          if (filter % SF_DOTS == 0) {                                                           \
            memset(totals, 0, sizeof totals);                                                    \
            sf_dot_s8(totals, sf_min(shape->filters - filter, SF_DOTS), x,                       \
                      weights + filter * depth, &p->dots, sf_dot_rows);                          \
          }                                                                                      \
          const int32_t next = sf_rescale(totals[filter % SF_DOTS], p->feature[0], p->feature[1]); \
          state[memory - 1] = (type)(sf_clamp(next, low, high) + state_zero);                    \
          for (int32_t i = 0; i < memory; i++) {                                                 \
            sum += (uint32_t)time[i] * (uint32_t)(state[i] - state_zero);                        \
          }                                                                                      \
        }                                                                                        \
        const int32_t steps = sf_rescale((int32_t)sum, p->factor[0], p->factor[1]);              \
        *y++ = (int8_t)sf_clamp(sf_wrapping_add(steps, p->zero), INT8_MIN, INT8_MAX);            \
      }                                                                                          \
    }                                                                                            \
  }

SF_SVDF(sf_svdf_s8, int8_t, INT8_MIN, INT8_MAX)

SF_SVDF(sf_svdf_s16, int16_t, INT16_MIN, INT16_MAX)
