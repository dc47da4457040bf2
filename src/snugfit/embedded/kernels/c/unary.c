/* Ops on one operand, item by item. */

#include "curves.c"
#include "pixels.c"

/* Defines an op as a `formula` of `x`, and of the floats `p` that are its params. */
#define SF_UNARY(name, formula)                                                             \
  SF_FUNCTION void name(const void *from, void *to, int32_t nbytes, const void *params) {   \
    const float *p = (const float *)params;                                                 \
    (void)p;                                                                                \
    for (int32_t i = 0; i < nbytes / 4; i++) {                                              \
      const float x = ((const float *)from)[i];                                             \
      ((float *)to)[i] = formula;                                                           \
    }                                                                                       \
  }

SF_UNARY(sf_relu_f32, sf_clamp_f32(x, p[0], p[1]))

SF_UNARY(sf_leaky_relu_f32, x > 0 ? x : x * p[0])

SF_UNARY(sf_hard_swish_f32, x * sf_clamp_f32(x + 3, 0, 6) / 6)

SF_UNARY(sf_logistic_f32, 1 / (1 + expf(-x)))

SF_UNARY(sf_tanh_f32, tanhf(x))

SF_UNARY(sf_abs_f32, fabsf(x))

SF_UNARY(sf_neg_f32, -x)

SF_UNARY(sf_sign_f32, (float)((x > 0) - (x < 0)))

SF_UNARY(sf_floor_f32, floorf(x))

SF_UNARY(sf_ceil_f32, ceilf(x))

SF_UNARY(sf_round_f32, rintf(x))

SF_UNARY(sf_square_f32, x * x)

SF_UNARY(sf_sqrt_f32, sqrtf(x))

SF_UNARY(sf_rsqrt_f32, 1 / sqrtf(x))

SF_UNARY(sf_exp_f32, expf(x))

SF_UNARY(sf_log_f32, logf(x))

SF_UNARY(sf_sin_f32, sinf(x))

SF_UNARY(sf_cos_f32, cosf(x))

SF_UNARY(sf_elu_f32, x < 0 ? expm1f(x) : x)

SF_UNARY(sf_gelu_f32, 0.5f * x * erfcf(x * -0.70710678f))

SF_UNARY(sf_gelu_tanh_f32, 0.5f * x * (1 + tanhf(0.79788456f * (x + 0.044715f * x * x * x))))

/* Defines an op on integers as a `formula` of `x`, and of its params `p`. */
#define SF_UNARY_INTEGER(name, type, params_type, formula)                                \
  SF_FUNCTION void name(const void *from, void *to, int32_t nbytes, const void *params) { \
    const params_type *p = (const params_type *)params;                                   \
    (void)p;                                                                              \
    for (int32_t i = 0; i < nbytes / (int32_t)sizeof(type); i++) {                        \
      const int32_t x = ((const type *)from)[i];                                          \
      ((type *)to)[i] = (type)(formula);                                                  \
    }                                                                                     \
  }

SF_UNARY_INTEGER(sf_logical_not, uint8_t, void, !x)

SF_UNARY_INTEGER(sf_abs_s32, int32_t, void, x < 0 ? 0u - (uint32_t)x : (uint32_t)x)

SF_UNARY_INTEGER(sf_neg_s32, int32_t, void, 0u - (uint32_t)x)

SF_UNARY_INTEGER(sf_sign_s32, int32_t, void, (x > 0) - (x < 0))

SF_UNARY_INTEGER(sf_sampled_s16, int16_t, int16_t, sf_sampled_at(p, x))

/* Its params are the scales of its input and its output. */
SF_UNARY_INTEGER(sf_sqrt_s16, int16_t, float,
                 sf_clamp_f32(sqrtf((float)sf_max(x, 0) * p[0]) / p[1], 0, INT16_MAX))

/* The factors from 0 up and below 0, each a multiplier and a shift. */
typedef struct {
  int32_t factors[4], low, high;
} sf_slopes;

SF_INLINE int32_t sf_sloped(const sf_slopes *p, int32_t x) {
  const int32_t *factor = p->factors + 2 * (x < 0);
  return sf_clamp(sf_rescale(x, factor[0], factor[1]), p->low, p->high);
}

SF_UNARY_INTEGER(sf_slopes_s16, int16_t, sf_slopes, sf_sloped(p, x))

/* The params of these are a multiplier and a right shift for their argument, and then the curve. */
SF_INLINE int32_t sf_argument(const uint16_t *p, int32_t x) {
  return (x * p[0] + (int32_t)((uint32_t)1 << p[1] >> 1)) >> p[1];
}

SF_UNARY_INTEGER(sf_logistic_s16, int16_t, uint16_t, sf_logistic_at(p + 2, sf_argument(p, x)))

SF_UNARY_INTEGER(sf_tanh_s16, int16_t, uint16_t, sf_tanh_at(p + 2, sf_argument(p, x)))

typedef struct {
  int32_t x_zero, multiplier, shift, zero, high;
} sf_rsqrt_params;

/* It is the greatest result for 0, and also below that, where TFLite Micro stops. */
SF_FUNCTION int32_t sf_rsqrt_at(const sf_rsqrt_params *p, int32_t x) {
  int32_t shift;
  if (x <= p->x_zero) return p->high;
  const int32_t multiplier = sf_inverse_root(x - p->x_zero, &shift);
  const int32_t y = sf_rescale(sf_rescale(1, multiplier, shift + 20), p->multiplier, p->shift);
  return sf_clamp(sf_wrapping_add(y, p->zero), -p->high - 1, p->high);
}

SF_UNARY_INTEGER(sf_rsqrt_s8, int8_t, sf_rsqrt_params, sf_rsqrt_at(p, x))

SF_UNARY_INTEGER(sf_rsqrt_s16, int16_t, sf_rsqrt_params, sf_rsqrt_at(p, x))
