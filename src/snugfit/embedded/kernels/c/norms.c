/* L2_NORMALIZATION along the last axis, and L2_POOL_2D. */

#include "curves.c"
#include "pixels.c"
#include "windows.c"

/* The params of both are the depth, and the zero point of the input. */
SF_FUNCTION void sf_normalize_f32(const void *from, void *to, int32_t nbytes, const void *params) {
  const int32_t depth = *(const int32_t *)params;
  for (int32_t first = 0; first < nbytes / 4; first += depth) {
    const float *x = (const float *)from + first;
    float sum = 0;
    for (int32_t i = 0; i < depth; i++) sum += x[i] * x[i];
    const float root = sqrtf(sum), norm = root < 1e-6f ? 1e-6f : root;
    for (int32_t i = 0; i < depth; i++) ((float *)to)[first + i] = x[i] / norm;
  }
}

SF_FUNCTION void sf_normalize_s8(const void *from, void *to, int32_t nbytes, const void *params) {
  const int32_t depth = ((const int32_t *)params)[0], zero = ((const int32_t *)params)[1];
  for (int32_t first = 0; first < nbytes; first += depth) {
    const int8_t *x = (const int8_t *)from + first;
    int32_t sum = 0, shift;
    for (int32_t i = 0; i < depth; i++) sum += (x[i] - zero) * (x[i] - zero);
    const int32_t multiplier = sf_inverse_root(sum, &shift);
    for (int32_t i = 0; i < depth; i++) {
      const int32_t y = sf_rescale(x[i] - zero, multiplier, shift + 7);
      ((int8_t *)to)[first + i] = (int8_t)sf_clamp(y, INT8_MIN, INT8_MAX);
    }
  }
}

SF_FUNCTION void sf_l2_pool(const sf_in *in, const sf_out *out, const sf_box *part,
                            const sf_window *window, const float *limits) {
  const int32_t depth = out->pixel_bytes / 4;
  sf_patch patch;
  for (int32_t y = part->top; y < part->bottom; y++) {
    sf_move_down(&patch, window, y);
    for (int32_t x = part->left; x < part->right; x++) {
      float *to = (float *)sf_write(out, y, x);
      sf_move_across(&patch, x);
      memset(to, 0, (size_t)out->pixel_bytes);
      for (int32_t i = 0; i < patch.rows.count; i++) {
        const float *from = (const float *)sf_patch_row(&patch, in, i);
        for (int32_t n = 0; n < patch.columns.count; n++, from += depth) {
          for (int32_t c = 0; c < depth; c++) to[c] += from[c] * from[c];
        }
      }
      for (int32_t c = 0; c < depth; c++) {
        const float mean = to[c] / (float)(patch.rows.count * patch.columns.count);
        to[c] = sf_clamp_f32(sqrtf(mean), limits[0], limits[1]);
      }
    }
  }
}
