/* The products of a run of int8 or int16 items with the filters of a tile.

   Filters are stored in pairs: an int16 holds `256 * second + first + 128`, and for int4 a byte
   holds `16 * second + first + 8`. So a product with it gives `256 * second * x + first * x +
   128 * x` with no unpacking, a product with its upper half gives `second * x`, and the first's
   total follows from those two and the sum of the items.

   The bias takes care of the items' zero point. Filters are taken up to four at a time,
   and their weights up to 16: the weights, the bias and the totals have room for that. */

#include "fixed_point.c"
#include "products_dsp.c"
#include "products_helium.c"

/* Adds the products of as many items as fit in a chunk, and returns how many that is. With loops
   over a multiple of 8 items of 16 bits, a compiler vectorises this at -O2. */
SF_INLINE int32_t sf_multiply_plainly(const sf_tile *tile, const uint8_t *weights,
                                      const uint8_t *items, int32_t step, int32_t count,
                                      int32_t item_bytes, int is_int4) {
  const int32_t taken = sf_min(count, SF_CHUNK), padded = (taken + 7) & ~7;
  const int32_t stride = tile->layer->stride, size = is_int4 ? 1 : 2, bits = 4 * size;
  /* Sums of products of int16 with a pair or with its upper bits would overflow. */
  const int16_t upper = (int16_t)-(1 << bits), lower = (int16_t)(item_bytes == 1 ? -1 : ~upper);
  const int32_t early = item_bytes == 1 ? 0 : bits, late = bits - early;
  int16_t chunk[SF_CHUNK];
  for (int32_t i = taken; i < padded; i++) chunk[i] = 0;
  for (int32_t p = 0; p < tile->pixels; p++) {
    const int32_t *from = tile->from + p * tile->from_pitch;
    const uint8_t *u = weights;
    int32_t *to = tile->totals + p * tile->pitch, sum = 0;
    for (int32_t i = 0; i < taken; i++) {
      sum += chunk[i] = (int16_t)sf_item(items + p * step, i, item_bytes);
    }
    for (int32_t left = tile->filters;; left -= 4, from += 4, to += 4, u += 2 * stride) {
      const uint8_t *const v = left > 2 ? u + stride : u;
      int32_t both0 = -sum * (1 << (bits - 1)), both1 = both0, second0 = 0, second1 = 0;
      for (int32_t i = 0; i < padded; i++) {
        const int16_t a = (int16_t)sf_item(u, i, size), b = (int16_t)sf_item(v, i, size);
        both0 += chunk[i] * (int32_t)(int16_t)(a & lower);
        both1 += chunk[i] * (int32_t)(int16_t)(b & lower);
        second0 += chunk[i] * (int32_t)(int16_t)(early ? a >> early : a & upper);
        second1 += chunk[i] * (int32_t)(int16_t)(early ? b >> early : b & upper);
      }
      to[0] = sf_wrapping_add(from[0], both0 - (early ? 0 : second0));
      to[1] = sf_wrapping_add(from[1], second0 >> late);
      to[2] = sf_wrapping_add(from[2], both1 - (early ? 0 : second1));
      to[3] = sf_wrapping_add(from[3], second1 >> late);
      if (left <= 4) break;
    }
  }
  return taken;
}

/* An `sf_multiplier`, once its last two arguments are constants. */
SF_INLINE void sf_multiply(sf_tile *tile, int32_t start, const void *input, int32_t step,
                           int32_t nbytes, int32_t item_bytes, int is_int4) {
  const int32_t weight_bytes = is_int4 ? 1 : 2;
  const uint8_t *items = (const uint8_t *)input;
  const uint8_t *weights = tile->weights + (start >> (item_bytes - 1)) * weight_bytes;
  for (int32_t count = nbytes >> (item_bytes - 1), taken = count; count; count -= taken) {
#if SF_HELIUM
    sf_multiply_vectors(tile, weights, (uintptr_t)items, step, count, item_bytes, is_int4);
#else
#if SF_DSP
    if (SF_DSP_UNALIGNED || !is_int4) {
      taken = sf_multiply_words(tile, weights, items, step, count, item_bytes, is_int4);
    } else
#endif
      taken = sf_multiply_plainly(tile, weights, items, step, count, item_bytes, is_int4);
#endif
    sf_keep_totals(tile);
    items += taken * item_bytes;
    weights += taken * weight_bytes;
  }
}

#define SF_MULTIPLIER(name, item_bytes, is_int4)                                       \
  SF_FUNCTION void name(sf_tile *tile, int32_t start, const void *items, int32_t step, \
                        int32_t nbytes) {                                              \
    sf_multiply(tile, start, items, step, nbytes, item_bytes, is_int4);                \
  }

SF_MULTIPLIER(sf_multiply_s8, 1, 0)

SF_MULTIPLIER(sf_multiply_s8_int4, 1, 1)

SF_MULTIPLIER(sf_multiply_s16, 2, 0)

SF_MULTIPLIER(sf_multiply_s16_int4, 2, 1)

/* For weights with a zero point. */
SF_FUNCTION void sf_multiply_offset_s8(sf_tile *tile, int32_t start, const void *items,
                                       int32_t step, int32_t nbytes) {
  sf_multiply_s8(tile, start, items, step, nbytes);
  for (int32_t p = 0; p < tile->pixels; p++) {
    int32_t *const totals = tile->totals + p * tile->pitch;
    uint32_t sum = 0;
    for (int32_t i = 0; i < nbytes; i++) sum += (uint32_t)((const int8_t *)items)[p * step + i];
    const int32_t excess = (int32_t)(sum * (uint32_t)-tile->layer->weight_zero);
    for (int32_t i = 0; i < tile->filters; i++) totals[i] = sf_wrapping_add(totals[i], excess);
  }
}

/* For totals of two words. It takes so few items at a time that their products fit in one. */
SF_INLINE void sf_multiply_wide(sf_tile *tile, int32_t start, const void *items, int32_t step,
                                int32_t nbytes, sf_multiplier *multiply) {
  static const int32_t zeros[SF_TOTALS / 2] = {0};
  int32_t sums[SF_TOTALS / 2];
  sf_tile narrow = *tile;
  narrow.totals = sums;
  narrow.pitch /= 2;
  for (int32_t done = 0; done < nbytes; done += 2 * 496) {
    narrow.from = zeros;
    narrow.from_pitch = 0;
    multiply(&narrow, start + done, (const uint8_t *)items + done, step,
             sf_min(nbytes - done, 2 * 496));
    for (int32_t p = 0; p < tile->pixels; p++) {
      const int32_t *from = tile->from + p * tile->from_pitch;
      int32_t *to = tile->totals + p * tile->pitch;
      for (int32_t i = 0; i < tile->filters; i++, from += 2, to += 2) {
        const uint64_t total = sf_two_words(from) + (uint64_t)(int64_t)sums[p * narrow.pitch + i];
        to[0] = (int32_t)total;
        to[1] = (int32_t)(total >> 32);
      }
    }
    sf_keep_totals(tile);
  }
}

SF_FUNCTION void sf_multiply_wide_s16(sf_tile *tile, int32_t start, const void *items, int32_t step,
                                      int32_t nbytes) {
  sf_multiply_wide(tile, start, items, step, nbytes, sf_multiply_s16);
}

SF_FUNCTION void sf_multiply_wide_s16_int4(sf_tile *tile, int32_t start, const void *items,
                                           int32_t step, int32_t nbytes) {
  sf_multiply_wide(tile, start, items, step, nbytes, sf_multiply_s16_int4);
}

/* The most filters in a tile, in a row of `width` pixels. Helium takes two pixels at a time. The
   others widen a pixel's items again for each tile. */
SF_INLINE int32_t sf_most_filters(const sf_filters *layer, int32_t width) {
  return sf_min(layer->filters, SF_TOTALS >> (layer->words - 1) >> (SF_HELIUM && width > 1));
}

/* Gives a tile its filters, and returns how many pixels it then has room for. */
SF_INLINE int32_t sf_shape_tile(sf_tile *tile, int32_t filters) {
  tile->filters = filters;
  tile->pitch = ((filters + 3) & ~3) * tile->layer->words;
  const int32_t pixels = SF_TOTALS / tile->pitch;
  return SF_HELIUM && pixels > 1 ? pixels & ~1 : pixels;
}
