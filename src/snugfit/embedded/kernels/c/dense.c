/* Integer fully connected layers, and convolutions whose window is the pixel itself. */

#include "products.c"

SF_FUNCTION void sf_dense(const sf_in *in, const sf_out *out, const sf_box *part,
                          const sf_filters *layer, const void *weights, const int32_t *bias,
                          const int32_t *factors, sf_multiplier *multiply, sf_requantizer *finish,
                          int32_t *totals) {
  const int32_t width = part->right - part->left, most = sf_most_filters(layer, width);
  const int32_t in_step = in->pixel_bytes, out_step = out->pixel_bytes;
  sf_tile tile;
  tile.layer = layer;
  tile.totals = totals;
  for (int32_t y = part->top; y < part->bottom; y++) {
    const uint8_t *const from = (const uint8_t *)sf_read(in, y, part->left);
    uint8_t *to = (uint8_t *)sf_write(out, y, part->left);
    for (int32_t first = 0; first < layer->filters; first += most) {
      const int32_t pixels = sf_shape_tile(&tile, sf_min(layer->filters - first, most));
      tile.weights = (const uint8_t *)weights + (first >> 1) * layer->stride;
      for (int32_t x = 0; x < width; x += pixels) {
        tile.pixels = sf_min(width - x, pixels);
        sf_start_tile(&tile, first, bias, factors);
        multiply(&tile, 0, from + x * in_step, in_step, in_step);
        finish(&tile, to + x * out_step, out_step);
      }
      to += tile.filters * layer->item_bytes;
    }
  }
}

/* Adds the products of one box of a fully connected layer's input to the totals of all filters. */
SF_FUNCTION void sf_dense_add(void *totals, const sf_in *in, const sf_box *part, int32_t columns,
                              const sf_filters *layer, const void *weights,
                              sf_multiplier *multiply) {
  const int32_t nbytes = (part->right - part->left) * in->pixel_bytes;
  const int32_t most = sf_most_filters(layer, 1);
  sf_tile tile = {layer, NULL, NULL, NULL, NULL, 0, 0, 1, 0};
  for (int32_t y = part->top; y < part->bottom; y++) {
    const int32_t start = (y * columns + part->left) * in->pixel_bytes;
    for (int32_t first = 0; first < layer->filters; first += most) {
      tile.filters = sf_min(layer->filters - first, most);
      tile.weights = (const uint8_t *)weights + (first >> 1) * layer->stride;
      tile.from = tile.totals = (int32_t *)totals + first * layer->words;
      multiply(&tile, start, sf_read(in, y, part->left), 0, nbytes);
    }
  }
}

SF_FUNCTION void sf_dense_finish(void *out, const void *totals, const sf_filters *layer,
                                 const int32_t *factors, sf_requantizer *finish) {
  const int32_t *const from = (const int32_t *)totals;
  const sf_tile tile = {layer, NULL, factors, from, NULL, 0, 0, 1, layer->filters};
  finish(&tile, out, 0);
}
