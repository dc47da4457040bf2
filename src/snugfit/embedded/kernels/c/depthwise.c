/* Integer depthwise convolutions, with one filter for each channel. The taps of a window that meet
   the input are listed once, for all channels and all pixels of a row that are clipped alike. */

#include "taps.c"
#include "windows.c"

/* A larger window is taken in several lists. */
#define SF_LISTED_TAPS 15

/* Work in progress on a tile whose windows are `step` bytes apart. */
typedef struct {
  sf_tile tile;
  sf_patch patch;
  sf_tap_adder *add;
  const uint8_t *input;
  sf_listed_tap *taps;
  int32_t step;
} sf_depthwise_work;

/* Works off each list that gets full, and returns the length of the last. Inputs count from the
   patch's first column, in the row that is stored first. */
SF_FUNCTION int32_t sf_list_taps(sf_depthwise_work *work, const sf_in *in) {
  const sf_patch *const patch = &work->patch;
  const int32_t apart = patch->window->dilation[1] * in->pixel_bytes;
  const int32_t columns = patch->columns.count, stride = work->tile.layer->stride;
  sf_listed_tap *next = work->taps;
  int32_t room = SF_LISTED_TAPS;
  for (int32_t i = 0; i < patch->rows.count; i++) {
    int32_t input = (patch->rows.at + i * patch->window->dilation[0]) % in->held * in->row_bytes;
    int32_t weights = sf_patch_tap(patch, i) * stride;
    for (int32_t left = columns; left; left--, room--, next++, input += apart, weights += stride) {
      if (!room) {
        next->weights = -1;
        room = SF_LISTED_TAPS;
        next = work->taps;
        work->add(&work->tile, work->input, work->step, next, room);
      }
      next->input = input;
      next->weights = weights;
    }
  }
  next->weights = -1;
  return SF_LISTED_TAPS - room;
}

/* Makes `count` pixels that are clipped alike. */
SF_FUNCTION void sf_depthwise_run(sf_depthwise_work *work, const sf_in *in, uint8_t *out,
                                  int32_t count, const uint8_t *weights, const int32_t *bias,
                                  const int32_t *factors, sf_requantizer *finish) {
  sf_tile *const tile = &work->tile;
  const int32_t channels = tile->layer->groups, pixel_bytes = in->pixel_bytes;
  const int32_t column = work->patch.columns.count ? work->patch.columns.at - in->left : 0;
  int32_t listed = -1; /* the length of a list that holds all taps */
  for (int32_t first = 0; first < channels; first += SF_TOTALS) {
    const int32_t skipped = first * tile->layer->item_bytes;
    tile->filters = sf_min(channels - first, SF_TOTALS);
    tile->pitch = (tile->filters + 7) & ~7;
    tile->weights = weights + (first * tile->layer->weight_bits >> 3);
    for (int32_t x = 0, pixels = SF_TOTALS / tile->pitch; x < count; x += pixels) {
      int32_t length = listed;
      tile->pixels = sf_min(count - x, pixels);
      sf_start_tile(tile, first, bias, factors);
      work->input = in->base + (column * pixel_bytes + x * work->step + skipped);
      if (length < 0) {
        length = sf_list_taps(work, in);
        if (!tile->from_pitch) listed = length;
      }
      work->add(tile, work->input, work->step, work->taps, length);
      finish(tile, out + (x * pixel_bytes + skipped), pixel_bytes);
    }
  }
}

SF_FUNCTION void sf_depthwise(const sf_in *in, const sf_out *out, const sf_box *part,
                              const sf_window *window, const sf_filters *layer, const void *weights,
                              const int32_t *bias, const int32_t *factors, sf_tap_adder *add,
                              sf_requantizer *finish, int32_t *totals, void *scratch) {
  sf_depthwise_work work;
  work.tile.layer = layer;
  work.tile.totals = totals;
  work.add = add;
  work.taps = (sf_listed_tap *)scratch;
  work.step = window->stride[1] * in->pixel_bytes;
  for (int32_t y = part->top; y < part->bottom; y++) {
    sf_move_down(&work.patch, window, y);
    for (int32_t x = part->left, count; x < part->right; x += count) {
      count = sf_move_across_alike(&work.patch, x, part->right);
      sf_depthwise_run(&work, in, (uint8_t *)sf_write(out, y, x), count, (const uint8_t *)weights,
                       bias, factors, finish);
    }
  }
}
