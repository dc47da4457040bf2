/* ADD_N and CUMSUM. */

#include "fixed_point.c"
#include "pixels.c"

/* A total of int8 starts as -x_zero, and so does each term. As in TFLite Micro, that is once too
   often. It is then shifted by 19 bits and rescaled. */
typedef struct {
  int32_t x_zero, multiplier, shift, zero;
} sf_total_scales;

SF_INLINE int8_t sf_total_s8(const sf_total_scales *p, int32_t total) {
  const int32_t y = sf_rescale(sf_shift_left(total, 19), p->multiplier, p->shift);
  return (int8_t)sf_clamp(sf_wrapping_add(y, p->zero), INT8_MIN, INT8_MAX);
}

/* The terms of ADD_N are listed in scratch, so that they take no stack. */
SF_FUNCTION void sf_list_term(void *terms, int32_t at, const sf_in *in) {
  (void)sizeof(char[sizeof *in <= 24 ? 1 : -1]); /* the room that scratch has for each */
  memcpy((uint8_t *)terms + (size_t)at * sizeof *in, in, sizeof *in);
}

#define SF_ADD_N(name, type, total_type, zero, finish)                                  \
  SF_FUNCTION void name(const void *terms, int32_t count, const sf_out *out,            \
                        const sf_box *part, const sf_total_scales *p) {                 \
    const int32_t length = (part->right - part->left) * out->pixel_bytes / (int32_t)sizeof(type); \
    (void)p;                                                                            \
    for (int32_t y = part->top; y < part->bottom; y++) {                                \
      for (int32_t first = 0; first < length; first += 16) {                            \
        const int32_t some = sf_min(length - first, 16);                                \
        type *to = (type *)sf_write(out, y, part->left) + first;                        \
        total_type totals[16];                                                          \
        for (int32_t i = 0; i < some; i++) totals[i] = (total_type)(-(count + 1) * zero); \
        for (int32_t n = 0; n < count; n++) {                                           \
          sf_in in;                                                                     \
          memcpy(&in, (const uint8_t *)terms + (size_t)n * sizeof in, sizeof in);       \
          const type *x = (const type *)sf_read(&in, y, part->left) + first;            \
          for (int32_t i = 0; i < some; i++) totals[i] += (total_type)x[i];             \
        }                                                                               \
        for (int32_t i = 0; i < some; i++) to[i] = (type)(finish);                      \
      }                                                                                 \
    }                                                                                   \
  }

SF_ADD_N(sf_add_n_f32, float, float, 0, totals[i])

SF_ADD_N(sf_add_n_s32, int32_t, uint32_t, 0, totals[i])

SF_ADD_N(sf_add_n_s8, int8_t, int32_t, p->x_zero, sf_total_s8(p, totals[i]))

/* The axis has `length` items that are `inner` apart. */
typedef struct {
  int32_t length, inner, is_exclusive, is_reversed;
  sf_total_scales scales;
} sf_cumsum_params;

#define SF_CUMSUM(name, type, total_type, finish)                                         \
  SF_FUNCTION void name(const void *from, void *to, int32_t nbytes, const void *params) { \
    const sf_cumsum_params p = *(const sf_cumsum_params *)params;                         \
    const total_type zero = (total_type)p.scales.x_zero;                                  \
    const int32_t step = p.is_reversed ? -p.inner : p.inner;                              \
    for (int32_t n = 0; n < nbytes / (int32_t)sizeof(type) / p.length; n++) {             \
      int32_t at = (n / p.inner * p.length + p.is_reversed * (p.length - 1)) * p.inner;   \
      total_type after = 0 - zero;                                                        \
      at += n % p.inner;                                                                  \
      for (int32_t i = 0; i < p.length; i++, at += step) {                                \
        const total_type before = after;                                                  \
        after += (total_type)((const type *)from)[at] - zero;                             \
        const total_type total = p.is_exclusive ? before : after;                         \
        ((type *)to)[at] = (type)(finish);                                                \
      }                                                                                   \
    }                                                                                     \
  }

SF_CUMSUM(sf_cumsum_f32, float, float, total)

SF_CUMSUM(sf_cumsum_s32, int32_t, uint32_t, total)

SF_CUMSUM(sf_cumsum_s8, int8_t, uint32_t, sf_total_s8(&p.scales, (int32_t)total))
