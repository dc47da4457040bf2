/* Functions of one number in fixed point, with the roundings of TFLite Micro. */

#include "dsp.c"
#include "fixed_point.c"

/* Of a number above 0. */
SF_INLINE int32_t sf_leading_zeros(uint32_t x) {
#if defined(__GNUC__) && __SIZEOF_INT__ == 4
  return __builtin_clz(x);
#else
  int32_t count = 0;
  for (; !(x >> 31); x <<= 1) count++;
  return count;
#endif
}

SF_INLINE int32_t sf_saturate_s16(int32_t x) {
#if SF_DSP
  __asm__("ssat %0, #16, %1" : "=r"(x) : "r"(x) : "cc");
  return x;
#else
  return sf_clamp(x, INT16_MIN, INT16_MAX);
#endif
}

/* 1 / (1 + x), for x from 0 to 1 and both times 2^31, by three of Newton's steps. */
SF_INLINE int32_t sf_one_over_one_plus(int32_t x) {
  const int32_t half = (x >> 1) + ((int32_t)1 << 30), one = (int32_t)1 << 29;
  int32_t y = 1515870810 + sf_high_multiply(half, -1010580540); /* 48/17 - 32/17 half */
  for (int32_t step = 0; step < 3; step++) {
    y += 4 * sf_high_multiply(y, one - sf_high_multiply(half, y));
  }
  return y < 2 * one ? 2 * y : INT32_MAX;
}

/* Returns 1 / sqrt(x) as a multiplier, and sets its `shift`. It takes 0 for 1. */
SF_FUNCTION int32_t sf_inverse_root(int32_t x, int32_t *shift) {
  int32_t y = (int32_t)1 << 28; /* This and `half` have 28 bits after the point. */
  *shift = 0;
  if (x <= 1) return INT32_MAX;
  const int32_t pairs = (sf_leading_zeros((uint32_t)x) - 1) / 2 - 1;
  const int32_t half = sf_shift_right((pairs < 0 ? x >> 2 : x << 2 * pairs) >> 1, 1);
  for (int32_t step = 0; step < 5; step++) { /* Newton's: y = 1.5 y - half y^3 */
    const int32_t cube = 64 * sf_high_multiply(sf_high_multiply(y, y), y);
    y = 8 * (sf_high_multiply((int32_t)3 << 27, y) - sf_high_multiply(half, cube));
  }
  *shift = sf_min(pairs - 11, 0);
  return sf_high_multiply(y, 1518500250) << sf_max(pairs - 11, 0); /* sqrt(1/2) */
}

/* Inlined a dozen times, it would take much stack when nothing is optimised. */
SF_FUNCTION int32_t sf_times(int32_t a, int32_t b) { return sf_high_multiply(a, b); }

/* log(x / 2^19) times 2^26, for x from 2^19. With r near 2^(-1/4) as the digits of x, it is a
   multiple of log(2) / 2 plus a ratio of polynomials in r. */
SF_FUNCTION int32_t sf_logarithm(int32_t x) {
  const int32_t root = 1518500250, centre = 1805811301; /* 2^(-1/2) and 2^(-1/4) */
  const int32_t a = sf_leading_zeros((uint32_t)x) - 1;
  const int32_t b = sf_leading_zeros((uint32_t)sf_times(x, root)) - 1;
  const int64_t a_digits = 2 * (int64_t)sf_times(x << a, root), b_digits = (int64_t)x << b;
  const int32_t r = (int32_t)(a_digits < b_digits ? a_digits : b_digits);
  const int32_t quarters = sf_max(45 - 4 * a, 47 - 4 * b);
  const int32_t p = (int32_t)(((int64_t)r + centre + 1) >> 1), q = 2 * (r - centre);
  const int32_t square = sf_times(q, q), cube = sf_times(q, square);
  const int32_t above = sf_times(q, r) + sf_times(cube, 117049297);
  const int32_t series = 1057819769 + q + sf_times(square, 127690142);
  const int32_t below = sf_times(p, series) + sf_times(q, 638450708);
  const int32_t rest = sf_times(sf_shift_right(above, 6), sf_one_over_one_plus(below));
  return 2 * (sf_times(sf_shift_left(quarters, 23), 1488522236) + rest); /* log(2) */
}

/* Interpolates between the entries of a table, which are 2^bits apart, and scales by 2^bits. */
SF_INLINE int32_t sf_interpolate(const uint16_t *table, int32_t x, int32_t bits) {
  const uint16_t *near = table + (x >> bits);
  return ((int32_t)near[0] << bits) + (x & ((1 << bits) - 1)) * ((int32_t)near[1] - near[0]);
}

/* Both take their argument times 3 * 2^12 and give their result times 2^15. Entry `i` of `curve`
   is the logistic function of i / 24, times 2^16. */
SF_INLINE int32_t sf_logistic_at(const uint16_t *curve, int32_t x) {
  const int32_t y = (sf_interpolate(curve, sf_min(x < 0 ? -x : x, 254 * 512), 9) + 512) >> 10;
  return x < 0 ? 32768 - y : y;
}

SF_INLINE int32_t sf_tanh_at(const uint16_t *curve, int32_t x) {
  const int32_t doubled = sf_interpolate(curve, sf_min(x < 0 ? -x : x, 255 * 256), 8);
  const int32_t y = ((doubled + 128) >> 8) - 32768;
  return x < 0 ? -y : y;
}

/* A function of int16, from its 513 values at every 128th number. */
SF_INLINE int16_t sf_sampled_at(const int16_t *samples, int32_t x) {
  const int16_t *near = samples + 256 + (x >> 7);
  const int32_t rise = (int16_t)(near[1] - near[0]);
  return (int16_t)(near[0] + ((rise * (x & 127) + 64) >> 7));
}
