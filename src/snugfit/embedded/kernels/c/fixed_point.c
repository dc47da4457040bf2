/* Fixed-point arithmetic that rounds as TFLite Micro does. Like it, this takes `>>` to keep the
   sign, and a cast to a signed type to wrap. */

#include "views.c"

/* Wraps, where the operator would be undefined. */
SF_INLINE int32_t sf_shift_left(int32_t x, int32_t bits) { return (int32_t)((uint32_t)x << bits); }

SF_INLINE int32_t sf_wrapping_add(int32_t a, int32_t b) {
  return (int32_t)((uint32_t)a + (uint32_t)b);
}

/* a * b / 2^31, with halves rounded up. At most one of them may be INT32_MIN. */
SF_INLINE int32_t sf_high_multiply(int32_t a, int32_t b) {
  return (int32_t)(((int64_t)a * b + ((int64_t)1 << 30)) >> 31);
}

/* x / 2^bits, for 0 to 31 bits, with halves rounded away from zero. */
SF_INLINE int32_t sf_shift_right(int32_t x, int32_t bits) {
  const int32_t mask = (int32_t)(((uint32_t)1 << bits) - 1);
  return (x >> bits) + ((x & mask) > (mask >> 1) + (x < 0));
}

/* x * multiplier * 2^(shift - 31), for a shift from -31 to 31. */
SF_INLINE int32_t sf_rescale(int32_t x, int32_t multiplier, int32_t shift) {
  const int32_t left = sf_max(shift, 0);
  return sf_shift_right(sf_high_multiply(sf_shift_left(x, left), multiplier), left - shift);
}

/* The same for 48 bits and a shift up to 7. It keeps 16 bits of the multiplier, and rounds once. */
SF_INLINE int32_t sf_rescale_wide(int64_t x, int32_t multiplier, int32_t shift) {
  const uint32_t rounded = multiplier < 0x7FFF0000 ? (uint32_t)(multiplier + 0x8000) >> 16 : 0x7FFF;
  const uint64_t product = (uint64_t)x * rounded + ((uint64_t)1 << (14 - shift));
  return (int32_t)((int64_t)product >> (15 - shift));
}
