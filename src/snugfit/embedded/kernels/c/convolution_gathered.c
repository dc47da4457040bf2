/* Integer convolutions whose windows are short runs of items, and transposed ones. The windows of
   two pixels are gathered in scratch, a piece at a time, with the zero point for the padding. */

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
   at row `top`. Scratch has `room` bytes for each, of which it has `held` those from `start` on. */
typedef struct {
  sf_tile tile;
  sf_multiplier *multiply;
  const sf_in *in;
  const sf_window *window;
  uint8_t *scratch;
  sf_reach rows, columns;
  int32_t top, step, room, start, held;
} sf_gathering;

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

SF_INLINE void sf_multiply_held(sf_gathering *work) {
  work->multiply(&work->tile, work->start, work->scratch, work->room, work->held);
}

SF_FUNCTION void sf_empty_scratch(sf_gathering *work) {
  sf_multiply_held(work);
  work->start += work->held;
  work->held = 0;
}

/* Gathers `count` bytes of each window, from byte `at` of a row that is NULL if it is padding. */
SF_FUNCTION void sf_gather_clipped(const sf_gathering *work, const uint8_t *row, int32_t at,
                                   int32_t count) {
  const int32_t room = work->room, zero = work->tile.layer->zero;
  const int32_t size = row ? work->window->size[1] * work->in->pixel_bytes : 0;
  const int32_t lacking = work->in->left * work->in->pixel_bytes;
  uint8_t *const to = work->scratch + work->held;
  for (int32_t p = 0; p < work->tile.pixels; p++, at += work->step) {
    const int32_t first = sf_max(at, 0), found = sf_min(at + count, size) - first;
    if (found < count) sf_fill_bytes(to + p * room, zero, count);
    if (found > 0) sf_copy_bytes(to + p * room + (first - at), row + (first - lacking), found);
  }
}

/* Gathers the windows in the group from byte `channel` on. Their last piece stays in scratch. */
SF_FUNCTION void sf_gather_windows(sf_gathering *work, int32_t channel) {
  const sf_in *const in = work->in;
  const sf_window *const window = work->window;
  const int32_t depth = work->tile.layer->depth, taps = work->columns.taps, room = work->room;
  const int32_t apart = window->dilation[1] * in->pixel_bytes;
  const int32_t length = apart == depth ? taps * depth : depth;
  const int32_t first = work->columns.at * in->pixel_bytes + channel, end = first + taps * apart;
  const int32_t run_step = apart == depth ? length : apart, lacking = in->left * in->pixel_bytes;
  const int32_t second = work->tile.pixels > 1 ? work->step : 0;
  const int32_t last = end - run_step + length + second;
  const int is_inside = first >= 0 && last <= window->size[1] * in->pixel_bytes;
  int32_t y = work->rows.at;
  for (int32_t left = work->rows.taps; left; left--, y += window->dilation[0]) {
    const uint8_t *row = NULL;
    if ((uint32_t)y < (uint32_t)window->size[0]) {
      row = in->base + (work->top + y) % in->held * in->row_bytes;
    }
    for (int32_t run = first; run != end; run += run_step) {
      for (int32_t at = run, count; at != run + length; at += count, work->held += count) {
        if (work->held == room) sf_empty_scratch(work);
        count = sf_min(run + length - at, room - work->held);
        if (row && is_inside) {
          uint8_t *const to = work->scratch + work->held;
          sf_copy_bytes(to, row + (at - lacking), count);
          if (second) sf_copy_bytes(to + room, row + (at - lacking + second), count);
        } else {
          sf_gather_clipped(work, row, at, count);
        }
      }
    }
  }
}

/* Makes `count` pixels of a row that are of one phase, and `step` bytes apart. */
SF_FUNCTION void sf_convolve_phase(sf_gathering *work, uint8_t *out, int32_t step, int32_t count,
                                   const uint8_t *weights, const int32_t *bias,
                                   const int32_t *factors, sf_requantizer *finish) {
  sf_tile *const tile = &work->tile;
  const sf_filters *const layer = tile->layer;
  const int32_t most = sf_most_filters(layer, count), pixels = sf_min(sf_shape_tile(tile, most), 2);
  const int32_t start = layer->depth * (work->rows.before * work->window->taps[1] +
                                        work->rows.taps * work->columns.before);
  for (int32_t x = 0; x < count; x += pixels) {
    tile->pixels = sf_min(count - x, pixels);
    tile->weights = weights;
    for (int32_t group = 0, first = 0; group < layer->groups; group++) {
      int is_held = 0; /* Windows that fit in scratch are gathered only once. */
      for (int32_t left = layer->filters; left; left -= tile->filters, first += tile->filters) {
        tile->filters = sf_min(left, most);
        sf_start_tile(tile, first, bias, factors);
        if (!is_held) {
          work->start = start;
          work->held = 0;
          sf_gather_windows(work, group * layer->depth);
          is_held = work->start == start;
        }
        if (work->held) sf_multiply_held(work);
        finish(tile, out + (x * step + first * layer->item_bytes), step);
        tile->weights += ((tile->filters + 1) >> 1) * layer->stride;
      }
    }
    work->columns.at += pixels * work->window->stride[1];
  }
}

SF_FUNCTION void sf_conv_gathered(const sf_in *in, const sf_out *out, const sf_box *part,
                                  const sf_window *window, const sf_filters *layer,
                                  const void *weights, const int32_t *bias, const int32_t *factors,
                                  sf_multiplier *multiply, sf_requantizer *finish, int32_t *totals,
                                  void *scratch, int32_t room) {
  const int32_t spread = window->spread[1], phases = sf_min(spread, window->taps[1] + 1);
  sf_gathering work;
  work.tile.layer = layer;
  work.tile.totals = totals;
  work.multiply = multiply;
  work.in = in;
  work.window = window;
  work.scratch = (uint8_t *)scratch;
  work.room = room;
  work.step = window->stride[1] * in->pixel_bytes;
  for (int32_t y = part->top; y < part->bottom; y++) {
    sf_find_reach(&work.rows, window, 0, y % window->results);
    work.top = y / window->results * window->size[0];
    for (int32_t x = part->left; x < sf_min(part->right, part->left + spread); x++) {
      sf_find_reach(&work.columns, window, 1, x);
      const int32_t phase = work.rows.phase * phases + work.columns.phase;
      const int32_t *const own = bias + phase * layer->groups * layer->filters * layer->words;
      sf_convolve_phase(&work, (uint8_t *)sf_write(out, y, x), spread * out->pixel_bytes,
                        (part->right - x + spread - 1) / spread, (const uint8_t *)weights, own,
                        factors, finish);
    }
  }
}
