/* How kernels reach tensors. */

#include <float.h>
#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

/* A function that is not inlined keeps its stack frame to itself. With no copy of it made for one
   caller's constants either, it has the same size and speed in every model. */
#if defined(__GNUC__) && __GNUC__ >= 8 && !defined(__clang__)
#define SF_FUNCTION static __attribute__((noipa))
#elif defined(__GNUC__)
#define SF_FUNCTION static __attribute__((noinline))
#else
#define SF_FUNCTION static
#endif

/* Where nothing is optimised, inlining would only add frames up. clang warns of a helper that only
   another core's path calls, unless it may be unused. */
#if defined(__GNUC__) && defined(__OPTIMIZE__)
#define SF_INLINE static inline __attribute__((always_inline, unused))
#elif defined(__GNUC__)
#define SF_INLINE static inline __attribute__((unused))
#else
#define SF_INLINE static inline
#endif

/* Half-open ranges of rows and of columns. */
typedef struct {
  int32_t top, bottom, left, right;
} sf_box;

/* A tensor to read. Only `held` of its rows exist at once, in a ring, and they start at column
   `left`. The pixels of a row follow one another. */
typedef struct {
  const uint8_t *base;
  int32_t held, left, row_bytes, pixel_bytes;
} sf_in;

/* A tensor to write, laid out like one to read. */
typedef struct {
  uint8_t *base;
  int32_t held, left, row_bytes, pixel_bytes;
} sf_out;

SF_INLINE const void *sf_read(const sf_in *in, int32_t y, int32_t x) {
  return in->base + (y % in->held * in->row_bytes + (x - in->left) * in->pixel_bytes);
}

SF_INLINE void *sf_write(const sf_out *out, int32_t y, int32_t x) {
  return out->base + (y % out->held * out->row_bytes + (x - out->left) * out->pixel_bytes);
}

SF_INLINE int32_t sf_min(int32_t a, int32_t b) { return a < b ? a : b; }

SF_INLINE int32_t sf_max(int32_t a, int32_t b) { return a > b ? a : b; }

SF_INLINE int32_t sf_clamp(int32_t x, int32_t low, int32_t high) {
  return sf_min(sf_max(x, low), high);
}

SF_INLINE float sf_clamp_f32(float x, float low, float high) {
  return x < low ? low : x > high ? high : x;
}
