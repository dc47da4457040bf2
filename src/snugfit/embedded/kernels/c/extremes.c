/* ARG_MAX and ARG_MIN. */

#include "pixels.c"

/* The axis has `length` items that are `inner` apart, and an index has `index_bytes`. */
typedef struct {
  int32_t length, inner, seeks_least, index_bytes;
} sf_extreme_params;

#define SF_EXTREME(name, type)                                                              \
  SF_FUNCTION void name(const void *from, void *to, int32_t nbytes, const void *params) {   \
    const sf_extreme_params p = *(const sf_extreme_params *)params;                         \
    for (int32_t n = 0, count = nbytes / (int32_t)sizeof(type) / p.length; n < count; n++) {  \
      const type *x = (const type *)from + (n - n % p.inner) * p.length + n % p.inner;      \
      int32_t found = 0;                                                                    \
      for (int32_t i = 1; i < p.length; i++) {                                              \
        const type item = x[i * p.inner], best = x[found * p.inner];                        \
        if (p.seeks_least ? item < best : item > best) found = i;                           \
      }                                                                                     \
      const int64_t wide = found;                                                           \
      const void *index = p.index_bytes == 4 ? (const void *)&found : (const void *)&wide;  \
      memcpy((uint8_t *)to + n * p.index_bytes, index, (size_t)p.index_bytes);              \
    }                                                                                       \
  }

SF_EXTREME(sf_extreme_s8, int8_t)

SF_EXTREME(sf_extreme_s16, int16_t)

SF_EXTREME(sf_extreme_f32, float)
