/* Windows that slide over the rows and columns of an image. */

#include "views.c"

/* Each pair is for rows, then columns. The images of a batch lie one below another, and each gives
   `results` rows. A transposed convolution sees its input's pixels `spread` apart. */
typedef struct {
  int32_t size[2], taps[2], stride[2], dilation[2], spread[2], padding[2], results;
} sf_window;

/* Along one axis, `count` taps meet the input: tap `first + i * spread` at `at + i * dilation`. */
typedef struct {
  int32_t at, first, count;
} sf_taps;

/* The part of the input that the window of one result meets. */
typedef struct {
  const sf_window *window;
  sf_taps rows, columns;
} sf_patch;

SF_INLINE void sf_find_taps(sf_taps *taps, const sf_window *window, int32_t axis, int32_t result) {
  const int32_t size = window->size[axis], step = window->dilation[axis];
  const int32_t spread = window->spread[axis], count = window->taps[axis];
  const int32_t start = result * window->stride[axis] - window->padding[axis];
  const int32_t last = start + (count - 1) * step;
  if (spread > 1) {
    taps->at = start > 0 ? (start + spread - 1) / spread : 0;
    taps->first = taps->at * spread - start;
    taps->count = sf_min(last / spread + 1, size) - taps->at;
  } else {
    taps->first = start < 0 ? (step - 1 - start) / step : 0;
    taps->at = start + taps->first * step;
    taps->count = (last < size ? count : (size - start + step - 1) / step) - taps->first;
  }
}

SF_FUNCTION void sf_move_down(sf_patch *patch, const sf_window *window, int32_t y) {
  patch->window = window;
  sf_find_taps(&patch->rows, window, 0, y % window->results);
  patch->rows.at += y / window->results * window->size[0];
}

SF_FUNCTION void sf_move_across(sf_patch *patch, int32_t x) {
  sf_find_taps(&patch->columns, patch->window, 1, x);
}

/* The first pixel in row `i` of a patch that has columns. */
SF_INLINE const void *sf_patch_row(const sf_patch *patch, const sf_in *in, int32_t i) {
  return sf_read(in, patch->rows.at + i * patch->window->dilation[0], patch->columns.at);
}

/* The number of the tap that meets that pixel. */
SF_INLINE int32_t sf_patch_tap(const sf_patch *patch, int32_t i) {
  const int32_t row = patch->rows.first + i * patch->window->spread[0];
  return row * patch->window->taps[1] + patch->columns.first;
}

/* Moves to column `x`, and returns how many results from there to before `right` have the same
   taps: all that meet no padding, or else just this one. */
SF_INLINE int32_t sf_move_across_alike(sf_patch *patch, int32_t x, int32_t right) {
  const sf_window *const window = patch->window;
  sf_move_across(patch, x);
  if (patch->columns.count < window->taps[1]) return 1;
  const int32_t last = patch->columns.at + (window->taps[1] - 1) * window->dilation[1];
  return sf_min((window->size[1] - 1 - last) / window->stride[1] + 1, right - x);
}
