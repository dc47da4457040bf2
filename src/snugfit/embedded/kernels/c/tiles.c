/* Integer filters work on tiles: the totals of some filters in some pixels of a row. Products are
   added to a tile, and then it is requantised. Only those two steps differ by type and by core. */

#include "dsp.c"

/* The words of a tile's totals. They are on the stack, in the small frame of a kernel's caller. */
#define SF_TOTALS 64

/* There are `groups` of `filters`, each over `depth` bytes of a pixel. Weights lie in rows that are
   `stride` bytes apart. A total has `words`, and a filter's factors are `step` words after the last
   one's, or 0 if all share them. */
typedef struct {
  int32_t groups, filters, depth, stride, item_bytes, weight_bits, words, step;
  int32_t zero, weight_zero, result_zero, low, high;
} sf_filters;

/* Products are added to `from`, which is the bias at first and then the `totals`. The pitches are
   the words from one pixel to the next. */
typedef struct {
  const sf_filters *layer;
  const uint8_t *weights;
  const int32_t *factors, *from;
  int32_t *totals;
  int32_t from_pitch, pitch, pixels, filters;
} sf_tile;

/* Adds the products of `nbytes` of items, which are `step` bytes apart from pixel to pixel. They
   are those from byte `start` on of all that a filter meets. */
typedef void sf_multiplier(sf_tile *tile, int32_t start, const void *items, int32_t step,
                           int32_t nbytes);

/* Makes a tile's results, which are `step` bytes apart from pixel to pixel. */
typedef void sf_requantizer(const sf_tile *tile, void *out, int32_t step);

/* Turns to the filters from number `first` on. */
SF_INLINE void sf_start_tile(sf_tile *tile, int32_t first, const int32_t *bias,
                             const int32_t *factors) {
  tile->factors = factors + first * tile->layer->step;
  tile->from = bias + first * tile->layer->words;
  tile->from_pitch = 0;
}

SF_INLINE void sf_keep_totals(sf_tile *tile) {
  tile->from = tile->totals;
  tile->from_pitch = tile->pitch;
}

/* A total of two words has the low one first, and is aligned like one. */
SF_INLINE uint64_t sf_two_words(const int32_t *words) {
  return (uint64_t)(uint32_t)words[1] << 32 | (uint32_t)words[0];
}

SF_INLINE int32_t sf_item(const void *items, int32_t i, int32_t item_bytes) {
  return item_bytes == 1 ? ((const int8_t *)items)[i] : ((const int16_t *)items)[i];
}
