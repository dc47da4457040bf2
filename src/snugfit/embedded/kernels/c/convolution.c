/* Integer convolutions whose windows are long runs of items, which are multiplied where they lie.
   Taps on the padding are left out, so each way to clip a window has a bias of its own. */

#include "products.c"
#include "windows.c"

/* The bias of a window that is not clipped starts at word `centre`. For each tap that one loses at
   its start it is a step further, and for each at its end a step back. */
typedef struct {
  int32_t centre, steps[2];
} sf_biases;

SF_INLINE int32_t sf_bias_offset(const sf_biases *biases, const sf_window *window, int32_t axis,
                                 const sf_taps *taps) {
  return (2 * taps->first + taps->count - window->taps[axis]) * biases->steps[axis];
}

/* Work in progress on a tile whose windows are `step` bytes apart. In a row of a window there are
   `runs` of `length` bytes, `apart` from one another. */
typedef struct {
  sf_tile tile;
  sf_patch patch;
  sf_multiplier *multiply;
  const sf_in *in;
  int32_t step, runs, length, apart;
} sf_direct;

/* Adds the products of the tile's windows, which start `offset` bytes into the input's rows. */
SF_INLINE void sf_multiply_windows(sf_direct *work, int32_t offset) {
  const sf_in *const in = work->in;
  const sf_window *const window = work->patch.window;
  const int32_t depth = work->tile.layer->depth;
  int32_t y = work->patch.rows.at, start = sf_patch_tap(&work->patch, 0) * depth;
  for (int32_t left = work->patch.rows.count; left; left--, y += window->dilation[0]) {
    const int32_t at = y % in->held * in->row_bytes + offset;
    for (int32_t run = 0; run < work->runs; run++) {
      work->multiply(&work->tile, start + run * depth, in->base + (at + run * work->apart),
                     work->step, work->length);
    }
    start += window->taps[1] * depth;
  }
}

/* Makes `count` pixels that are clipped alike. */
SF_FUNCTION void sf_convolve_alike(sf_direct *work, uint8_t *out, int32_t step, int32_t count,
                                   const uint8_t *weights, const int32_t *bias,
                                   const int32_t *factors, sf_requantizer *finish) {
  sf_tile *const tile = &work->tile;
  const sf_filters *const layer = tile->layer;
  const int32_t most = sf_most_filters(layer, count), columns = work->patch.columns.count;
  int32_t offset = (work->patch.columns.at - work->in->left) * work->in->pixel_bytes;
  work->runs = work->apart == layer->depth ? columns > 0 : columns;
  work->length = work->apart == layer->depth ? columns * layer->depth : layer->depth;
  for (int32_t group = 0, first = 0; group < layer->groups; group++, offset += layer->depth) {
    for (int32_t left = layer->filters; left; left -= tile->filters, first += tile->filters) {
      const int32_t pixels = sf_shape_tile(tile, sf_min(left, most));
      tile->weights = weights;
      for (int32_t x = 0; x < count; x += pixels) {
        tile->pixels = sf_min(count - x, pixels);
        sf_start_tile(tile, first, bias, factors);
        sf_multiply_windows(work, offset + x * work->step);
        finish(tile, out + (x * step + first * layer->item_bytes), step);
      }
      weights += ((tile->filters + 1) >> 1) * layer->stride;
    }
  }
}

SF_FUNCTION void sf_conv(const sf_in *in, const sf_out *out, const sf_box *part,
                         const sf_window *window, const sf_filters *layer, const void *weights,
                         const int32_t *bias, const int32_t *factors, sf_multiplier *multiply,
                         sf_requantizer *finish, int32_t *totals, const sf_biases *biases) {
  sf_direct work;
  work.tile.layer = layer;
  work.tile.totals = totals;
  work.multiply = multiply;
  work.in = in;
  work.step = window->stride[1] * in->pixel_bytes;
  work.apart = window->dilation[1] * in->pixel_bytes;
  for (int32_t y = part->top; y < part->bottom; y++) {
    sf_move_down(&work.patch, window, y);
    const int32_t centre = biases->centre + sf_bias_offset(biases, window, 0, &work.patch.rows);
    for (int32_t x = part->left, count; x < part->right; x += count) {
      count = sf_move_across_alike(&work.patch, x, part->right);
      const int32_t own = centre + sf_bias_offset(biases, window, 1, &work.patch.columns);
      sf_convolve_alike(&work, (uint8_t *)sf_write(out, y, x), out->pixel_bytes, count,
                        (const uint8_t *)weights, bias + own, factors, finish);
    }
  }
}
