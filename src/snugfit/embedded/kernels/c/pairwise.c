/* Quotients, comparisons and other ops on two operands. The result of a line has no gaps. */

#include "curves.c"
#include "lines.c"

/* Defines an op as a `formula` of `a` and `b`, and of its params `p`. Items are copied, since the
   arena aligns nothing to 8 bytes. */
#define SF_PAIRWISE(name, type, result_type, params_type, formula)                  \
  SF_FUNCTION void name(const sf_line *line, const void *params) {                  \
    const params_type *p = (const params_type *)params;                             \
    const sf_line it = *line;                                                       \
    (void)p;                                                                        \
    for (int32_t i = 0; i < it.count; i++) {                                        \
      type a, b;                                                                    \
      memcpy(&a, (const uint8_t *)it.a + i * it.a_step, sizeof a);                  \
      memcpy(&b, (const uint8_t *)it.b + i * it.b_step, sizeof b);                  \
      ((result_type *)it.out)[i] = (result_type)(formula);                          \
    }                                                                               \
  }

/* The params of a DIV with no scales are its least and its greatest result. */
SF_PAIRWISE(sf_div_f32, float, float, float, sf_clamp_f32(a / b, p[0], p[1]))

/* In float32, a quotient could round up to a whole number. */
SF_PAIRWISE(sf_floor_div_f32, float, float, void, floor((double)a / (double)b))

SF_INLINE float sf_modulo_f32(float a, float b) {
  const float rest = fmodf(a, b);
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

SF_PAIRWISE(sf_floor_mod_f32, float, float, void, sf_modulo_f32(a, b))

SF_PAIRWISE(sf_pow_f32, float, float, void, powf(a, b))

SF_PAIRWISE(sf_atan2_f32, float, float, void, atan2f(a, b))

SF_PAIRWISE(sf_squared_difference_f32, float, float, void, (a - b) * (a - b))

/* These never trap: by 0, both are 0. */
SF_INLINE int32_t sf_quotient(int32_t a, int32_t b) {
  return b == -1 ? (int32_t)(0u - (uint32_t)a) : b ? a / b : 0;
}

SF_INLINE int32_t sf_remainder(int32_t a, int32_t b) { return b && b != -1 ? a % b : 0; }

/* Whether the quotient was rounded up. */
SF_INLINE int32_t sf_is_above(int32_t a, int32_t b) { return sf_remainder(a, b) && (a ^ b) < 0; }

SF_PAIRWISE(sf_div_s32, int32_t, int32_t, int32_t, sf_clamp(sf_quotient(a, b), p[0], p[1]))

SF_PAIRWISE(sf_floor_div_s32, int32_t, int32_t, void, sf_quotient(a, b) - sf_is_above(a, b))

SF_PAIRWISE(sf_floor_mod_s32, int32_t, int32_t, void, sf_remainder(a, b) + b * sf_is_above(a, b))

SF_PAIRWISE(sf_squared_difference_s32, uint32_t, uint32_t, void, (a - b) * (a - b))

/* Each factor is a multiplier and a shift. An operand is shifted by `bits` before its own. */
typedef struct {
  int32_t a_zero, a_factor[2], b_zero, b_factor[2], bits;
  int32_t factor[2], zero, low, high;
} sf_pair_scales;

/* `a - b`, at one scale. */
SF_INLINE int32_t sf_difference(const sf_pair_scales *p, int32_t a, int32_t b) {
  return sf_rescale(sf_shift_left(a - p->a_zero, p->bits), p->a_factor[0], p->a_factor[1]) -
         sf_rescale(sf_shift_left(b - p->b_zero, p->bits), p->b_factor[0], p->b_factor[1]);
}

SF_INLINE int32_t sf_squared(const sf_pair_scales *p, int32_t x) {
  const int32_t y = sf_rescale(x * x, p->factor[0], p->factor[1]);
  return sf_clamp(sf_wrapping_add(y, p->zero), p->low, p->high);
}

SF_PAIRWISE(sf_squared_difference_s8, int8_t, int8_t, sf_pair_scales,
            sf_squared(p, sf_difference(p, a, b)))

SF_PAIRWISE(sf_squared_difference_s16, int16_t, int16_t, sf_pair_scales,
            sf_squared(p, sf_difference(p, a, b)))

/* Multiplies by a reciprocal. By 0, where TFLite Micro stops, it saturates. */
SF_FUNCTION int32_t sf_divided(const sf_pair_scales *p, int32_t a, int32_t b) {
  const int32_t sign = b < p->b_zero ? -1 : 1;
  const int32_t above = sign * (a - p->a_zero), below = sign * (b - p->b_zero);
  int32_t y = 0;
  if (above && p->factor[0]) {
    const int32_t spare = sf_leading_zeros((uint32_t)below | 1);
    const int32_t room = sf_leading_zeros((uint32_t)(above < 0 ? ~above : above) | 1) - 1;
    const int32_t right = 31 - spare + room - p->factor[1];
    if (!below || right <= 0) return above > 0 ? p->high : p->low;
    const int32_t inverse = sf_one_over_one_plus(sf_shift_left(below, spare) & INT32_MAX);
    const int32_t ratio = sf_high_multiply(sf_shift_left(above, room), inverse);
    if (right < 32) y = sf_rescale(ratio, p->factor[0], -right);
  }
  return sf_clamp(y + p->zero, p->low, p->high);
}

SF_PAIRWISE(sf_div_s8, int8_t, int8_t, sf_pair_scales, sf_divided(p, a, b))

SF_PAIRWISE(sf_div_s16, int16_t, int16_t, sf_pair_scales, sf_divided(p, a, b))

/* The bits of `answers` are the results for less, equal, greater, and none of those. */
#define SF_ANSWER(answers, a, b) ((answers) >> (a < b ? 0 : a == b ? 1 : a > b ? 2 : 3) & 1)

SF_PAIRWISE(sf_compare_f32, float, uint8_t, int32_t, SF_ANSWER(*p, a, b))

SF_PAIRWISE(sf_compare_s32, int32_t, uint8_t, int32_t, SF_ANSWER(*p, a, b))

SF_PAIRWISE(sf_compare_s64, int64_t, uint8_t, int32_t, SF_ANSWER(*p, a, b))

/* The result has no zero point, so `zero` has the answers. */
SF_INLINE int32_t sf_compared(const sf_pair_scales *p, int32_t a, int32_t b) {
  const int32_t difference = sf_difference(p, a, b);
  return SF_ANSWER(p->zero, difference, 0);
}

SF_PAIRWISE(sf_compare_s8, int8_t, uint8_t, sf_pair_scales, sf_compared(p, a, b))

SF_PAIRWISE(sf_compare_s16, int16_t, uint8_t, sf_pair_scales, sf_compared(p, a, b))

/* Its param is a truth table. */
SF_PAIRWISE(sf_logical, uint8_t, uint8_t, int32_t, *p >> (2 * !!a + !!b) & 1)
