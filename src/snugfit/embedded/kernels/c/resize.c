/* Resizing. Tables give each row and column of the result the first one that it reads. */

#include "views.c"

SF_FUNCTION void sf_resize_nearest(const sf_in *in, const sf_out *out, const sf_box *part,
                                   const uint16_t *rows, const uint16_t *columns) {
  const int32_t nbytes = out->pixel_bytes, first = columns[part->left];
  for (int32_t y = part->top; y < part->bottom; y++) {
    const uint8_t *from = (const uint8_t *)sf_read(in, rows[y], first);
    uint8_t *to = (uint8_t *)sf_write(out, y, part->left);
    for (int32_t x = part->left; x < part->right; x++, to += nbytes) {
      memcpy(to, from + (columns[x] - first) * nbytes, (size_t)nbytes);
    }
  }
}

/* `downs` and `rights` are the weights of the next row and column, in 1024ths. What has no weight
   is not read. Halves are rounded away from zero. */
#define SF_BILINEAR(name, type, sum_type)                                                          \
  SF_FUNCTION void name(const sf_in *in, const sf_out *out, const sf_box *part,                    \
                        const uint16_t *rows, const uint16_t *columns, const uint16_t *downs,      \
                        const uint16_t *rights) {                                                  \
    const int32_t depth = out->pixel_bytes / (int32_t)sizeof(type), first = columns[part->left];   \
    for (int32_t y = part->top; y < part->bottom; y++) {                                           \
      const int32_t down = downs[y], up = 1024 - down;                                             \
      const type *above = (const type *)sf_read(in, rows[y], first);                               \
      const type *below = (const type *)sf_read(in, rows[y] + (down > 0), first);                  \
      type *to = (type *)sf_write(out, y, part->left);                                             \
      for (int32_t x = part->left; x < part->right; x++) {                                         \
        const int32_t right = rights[x], left = 1024 - right, next = right > 0 ? depth : 0;        \
        for (int32_t i = (columns[x] - first) * depth, end = i + depth; i < end; i++) {            \
          const sum_type sum = (sum_type)(above[i] * up + below[i] * down) * left +                \
                               (sum_type)(above[i + next] * up + below[i + next] * down) * right;  \
          *to++ = (type)((sum + 524288 - (sum < 0)) >> 20);                                        \
        }                                                                                          \
      }                                                                                            \
    }                                                                                              \
  }

SF_BILINEAR(sf_resize_bilinear_s8, int8_t, int32_t)

SF_BILINEAR(sf_resize_bilinear_s16, int16_t, int64_t)

SF_FUNCTION void sf_resize_bilinear_f32(const sf_in *in, const sf_out *out, const sf_box *part,
                                        const uint16_t *rows, const uint16_t *columns,
                                        const float *downs, const float *rights) {
  const int32_t depth = out->pixel_bytes / 4, first = columns[part->left];
  for (int32_t y = part->top; y < part->bottom; y++) {
    const float down = downs[y], up = 1 - down;
    const float *above = (const float *)sf_read(in, rows[y], first);
    const float *below = (const float *)sf_read(in, rows[y] + (down > 0), first);
    float *to = (float *)sf_write(out, y, part->left);
    for (int32_t x = part->left; x < part->right; x++) {
      const float right = rights[x], left = 1 - right;
      const int32_t next = right > 0 ? depth : 0;
      for (int32_t i = (columns[x] - first) * depth, end = i + depth; i < end; i++) {
        *to++ = above[i] * up * left + below[i] * down * left + above[i + next] * up * right +
                below[i + next] * down * right;
      }
    }
  }
}
