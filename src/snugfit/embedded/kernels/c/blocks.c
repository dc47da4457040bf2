/* Squares of `side` pixels, to one deep pixel and back. */

#include "views.c"

SF_FUNCTION void sf_space_to_depth(const sf_in *in, const sf_out *out, const sf_box *part,
                                   int32_t side) {
  const int32_t run = side * in->pixel_bytes;
  for (int32_t y = part->top; y < part->bottom; y++) {
    for (int32_t i = 0; i < side; i++) {
      const uint8_t *from = (const uint8_t *)sf_read(in, y * side + i, part->left * side);
      uint8_t *to = (uint8_t *)sf_write(out, y, part->left) + i * run;
      for (int32_t x = 0; x < part->right - part->left; x++) {
        memcpy(to + x * side * run, from + x * run, (size_t)run);
      }
    }
  }
}

SF_FUNCTION void sf_depth_to_space(const sf_in *in, const sf_out *out, const sf_box *part,
                                   int32_t side) {
  const int32_t run = out->pixel_bytes;
  for (int32_t y = part->top; y < part->bottom; y++) {
    uint8_t *to = (uint8_t *)sf_write(out, y, part->left);
    for (int32_t x = part->left, count; x < part->right; x += count, to += count * run) {
      const uint8_t *from = (const uint8_t *)sf_read(in, y / side, x / side);
      count = sf_min(side - x % side, part->right - x);
      memcpy(to, from + (y % side * side + x % side) * run, (size_t)(count * run));
    }
  }
}
