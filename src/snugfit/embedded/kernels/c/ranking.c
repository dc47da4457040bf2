/* TOPK_V2 along the last axis. Of equal items, the first comes first. */

#include "views.c"

#define SF_TOP(name, type)                                                                     \
  SF_FUNCTION void name(const sf_in *in, const sf_out *values, const sf_out *places,           \
                        const sf_box *part, int32_t depth, int32_t count) {                    \
    const int32_t vectors = (part->right - part->left) * places->pixel_bytes / (4 * count);    \
    for (int32_t y = part->top; y < part->bottom; y++) {                                       \
      const type *x = (const type *)sf_read(in, y, part->left);                                \
      type *best = (type *)sf_write(values, y, part->left);                                    \
      int32_t *found = (int32_t *)sf_write(places, y, part->left);                             \
      for (int32_t n = 0; n < vectors; n++, x += depth, best += count, found += count) {       \
        for (int32_t i = 0; i < depth; i++) {                                                  \
          int32_t at = sf_min(i, count);                                                       \
          for (; at > 0 && x[i] > x[found[at - 1]]; at--) {                                    \
            if (at < count) found[at] = found[at - 1];                                         \
          }                                                                                    \
          if (at < count) found[at] = i;                                                       \
        }                                                                                      \
        for (int32_t i = 0; i < count; i++) best[i] = x[found[i]];                             \
      }                                                                                        \
    }                                                                                          \
  }

SF_TOP(sf_top_s8, int8_t)

SF_TOP(sf_top_s16, int16_t)

SF_TOP(sf_top_f32, float)
