/* Integer convolutions. A window is a series of runs of items that follow one another in memory.
   Where a layer `is_direct`, runs are multiplied where they lie. Short ones and those that meet the
   padding are gathered in scratch first, with the zero point for the padding. */

#include "products.c"
#include "windows.c"

/* Along one axis, a result has `taps` from position `at` on, in the input or in its padding. In a
   transposed convolution, each of a few phases of results has its own taps and its own bias, and
   the weights are sorted by phase: `before` taps belong to earlier ones. */
typedef struct {
  int32_t at, taps, before, phase;
} sf_reach;

SF_INLINE void sf_find_reach(sf_reach *reach, const sf_window *window, int32_t axis,
                             int32_t result) {
  const int32_t spread = window->spread[axis], count = window->taps[axis];
  const int32_t start = result * window->stride[axis] - window->padding[axis];
  reach->at = start;
  reach->taps = count;
  reach->before = reach->phase = 0;
  if (spread > 1) {
    reach->at = (start > 0 ? start + spread - 1 : start) / spread;
    const int32_t first = reach->at * spread - start;
    reach->taps = count / spread + (first < count % spread);
    reach->before = first * (count / spread) + sf_min(first, count % spread);
    reach->phase = sf_min(first, count);
  }
}

/* Work in progress on the windows of a tile, which are `step` bytes apart, in the image that starts
   at row `top`. Scratch has `held` bytes of each, which are those from number `start` on. */
typedef struct {
  sf_tile tile;
  sf_multiplier *multiply;
  const sf_in *in;
  const sf_window *window;
  uint8_t *scratch;
  sf_reach rows, columns;
  int32_t top, step, is_inside, start, held;
} sf_convolution;

SF_INLINE void sf_copy_bytes(uint8_t *to, const uint8_t *from, int32_t count) {
#if SF_HELIUM
  __asm__ volatile(
      "wlstp.8 lr, %[count], 2f\n"
      "1: vldrb.8 q0, [%[from]], #16\n"
      "vstrb.8 q0, [%[to]], #16\n"
      "letp lr, 1b\n"
      "2:"
      : [to] "+&r"(to), [from] "+&r"(from) : [count] "r"(count) : "q0", "lr", "memory");
#else
  memcpy(to, from, (size_t)count);
#endif
}

SF_INLINE void sf_fill_bytes(uint8_t *to, int32_t value, int32_t count) {
#if SF_HELIUM
  __asm__ volatile(
      "vdup.8 q0, %[value]\n"
      "wlstp.8 lr, %[count], 2f\n"
      "1: vstrb.8 q0, [%[to]], #16\n"
      "letp lr, 1b\n"
      "2:"
      : [to] "+&r"(to) : [value] "r"(value), [count] "r"(count) : "q0", "lr", "memory");
#else
  memset(to, value, (size_t)count);
#endif
}

SF_INLINE void sf_multiply_held(sf_convolution *work) {
  work->multiply(&work->tile, work->start, work->scratch, work->tile.layer->room, work->held);
}

SF_FUNCTION void sf_empty_scratch(sf_convolution *work) {
  sf_multiply_held(work);
  work->start += work->held;
  work->held = 0;
}

/* Gathers `count` bytes of each window, from byte `at` of a row that is NULL if it is padding. */
SF_FUNCTION void sf_gather_clipped(const sf_convolution *work, const uint8_t *row, int32_t at,
                                   int32_t count) {
  const int32_t room = work->tile.layer->room, zero = work->tile.layer->zero;
  const int32_t size = row ? work->window->size[1] * work->in->pixel_bytes : 0;
  const int32_t lacking = work->in->left * work->in->pixel_bytes;
  uint8_t *const to = work->scratch + work->held;
  for (int32_t p = 0; p < work->tile.pixels; p++, at += work->step) {
    const int32_t first = sf_max(at, 0), found = sf_min(at + count, size) - first;
    if (found < count) sf_fill_bytes(to + p * room, zero, count);
    if (found > 0) sf_copy_bytes(to + p * room + (first - at), row + (first - lacking), found);
  }
}

SF_INLINE void sf_gather_run(sf_convolution *work, const uint8_t *row, int32_t at, int32_t lacking,
                             int32_t length) {
  const int32_t room = work->tile.layer->room, step = work->step;
  do {
    if (work->held == room) sf_empty_scratch(work);
    const int32_t count = sf_min(length, room - work->held);
    if (row && work->is_inside) {
      uint8_t *to = work->scratch + work->held;
      const uint8_t *from = row + (at - lacking);
      for (int32_t left = work->tile.pixels;; to += room, from += step) {
        sf_copy_bytes(to, from, count);
        if (!--left) break;
      }
    } else {
      sf_gather_clipped(work, row, at, count);
    }
    work->held += count;
    at += count;
    length -= count;
  } while (length);
}

/* Goes through the windows in the group from byte `channel` on. The last of them stays held. */
SF_FUNCTION void sf_walk_windows(sf_convolution *work, int32_t channel) {
  const sf_in *const in = work->in;
  const sf_window *const window = work->window;
  const int32_t depth = work->tile.layer->depth, taps = work->columns.taps;
  const int32_t apart = window->dilation[1] * in->pixel_bytes;
  const int32_t length = apart == depth ? taps * depth : depth;
  const int32_t first = work->columns.at * in->pixel_bytes + channel, end = first + taps * apart;
  const int32_t run_step = apart == depth ? length : apart, lacking = in->left * in->pixel_bytes;
  const int32_t is_direct = work->is_inside && work->tile.layer->is_direct;
  int32_t y = work->rows.at;
  for (int32_t left = work->rows.taps; left; left--, y += window->dilation[0]) {
    const uint8_t *row = NULL;
    if ((uint32_t)y < (uint32_t)window->size[0]) {
      row = in->base + (work->top + y) % in->held * in->row_bytes;
    }
    for (int32_t at = first; at != end; at += run_step) {
      if (row && is_direct) {
        if (work->held) sf_empty_scratch(work);
        work->multiply(&work->tile, work->start, row + (at - lacking), work->step, length);
        work->start += length;
      } else {
        sf_gather_run(work, row, at, lacking, length);
      }
    }
  }
}

/* Makes all results of the tile's pixels, `step` bytes apart, `most` filters at a time. */
SF_INLINE void sf_convolve_pixels(sf_convolution *work, uint8_t *out, int32_t step, int32_t most,
                                  const uint8_t *weights, const int32_t *bias,
                                  const int32_t *factors, sf_requantizer *finish) {
  sf_tile *const tile = &work->tile;
  const sf_filters *const layer = tile->layer;
  const int32_t start = layer->depth * (work->rows.before * work->window->taps[1] +
                                        work->rows.taps * work->columns.before);
  for (int32_t group = 0, first = 0; group < layer->groups; group++) {
    int32_t is_held = 0; /* Windows that fit in scratch are gathered only once. */
    for (int32_t left = layer->filters; left; left -= tile->filters, first += tile->filters) {
      tile->filters = sf_min(left, most);
      tile->weights = weights;
      sf_start_tile(tile, first, bias, factors);
      if (!is_held) {
        work->start = start;
        work->held = 0;
        sf_walk_windows(work, group * layer->depth);
        is_held = work->start == start;
      }
      if (work->held) sf_multiply_held(work);
      finish(tile, out + first * layer->item_bytes, step);
      weights += ((tile->filters + 1) >> 1) * layer->stride;
    }
  }
}

/* Makes `count` pixels of a row that are of one phase. */
SF_FUNCTION void sf_convolve_row(sf_convolution *work, uint8_t *out, int32_t step, int32_t count,
                                 const uint8_t *weights, const int32_t *bias,
                                 const int32_t *factors, sf_requantizer *finish) {
  const sf_filters *const layer = work->tile.layer;
  const sf_window *const window = work->window;
  const int32_t most = sf_most_filters(layer, count), fitting = sf_shape_tile(&work->tile, most);
  const int32_t stride = window->stride[1], gathered = sf_min(layer->gathered, fitting);
  const int32_t bottom = work->rows.at + (work->rows.taps - 1) * window->dilation[0];
  const int32_t is_direct = layer->is_direct && work->rows.at >= 0 && bottom < window->size[0];
  /* A window lies inside if it starts from column 0 to before this. */
  const int32_t limit = window->size[1] - (work->columns.taps - 1) * window->dilation[1];
  for (int32_t x = 0; x < count; x += work->tile.pixels) {
    const int32_t at = work->columns.at, inside = at < 0 ? 0 : (limit - at + stride - 1) / stride;
    int32_t pixels = gathered;
    if (is_direct && inside > gathered) pixels = inside < count - x ? inside & ~1 : inside;
    work->tile.pixels = pixels = sf_min(sf_min(pixels, fitting), count - x);
    work->is_inside = inside >= pixels;
    sf_convolve_pixels(work, out + x * step, step, most, weights, bias, factors, finish);
    work->columns.at += pixels * stride;
  }
}

SF_FUNCTION void sf_conv(const sf_in *in, const sf_out *out, const sf_box *part,
                         const sf_window *window, const sf_filters *layer, const void *weights,
                         const int32_t *bias, const int32_t *factors, sf_multiplier *multiply,
                         sf_requantizer *finish, int32_t *totals, void *scratch) {
  const int32_t spread = window->spread[1], phases = sf_min(spread, window->taps[1] + 1);
  sf_convolution work;
  work.tile.layer = layer;
  work.tile.totals = totals;
  work.multiply = multiply;
  work.in = in;
  work.window = window;
  work.scratch = (uint8_t *)scratch;
  work.step = window->stride[1] * in->pixel_bytes;
  for (int32_t y = part->top; y < part->bottom; y++) {
    sf_find_reach(&work.rows, window, 0, y % window->results);
    work.top = y / window->results * window->size[0];
    for (int32_t x = part->left; x < sf_min(part->right, part->left + spread); x++) {
      sf_find_reach(&work.columns, window, 1, x);
      const int32_t phase = work.rows.phase * phases + work.columns.phase;
      const int32_t *const own = bias + phase * layer->groups * layer->filters * layer->words;
      sf_convolve_row(&work, (uint8_t *)sf_write(out, y, x), spread * out->pixel_bytes,
                      (part->right - x + spread - 1) / spread, (const uint8_t *)weights, own,
                      factors, finish);
    }
  }
}
