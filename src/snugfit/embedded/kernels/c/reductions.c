/* Pools, means, sums and maxima. Each starts a total for each channel, folds items into it in the
   order in which they are stored, and then makes a result of it. */

#include "lanes.c"
#include "windows.c"

/* The most bytes of totals on the stack at once. */
#define SF_TOTAL_BYTES 256

/* Totals have 4 bytes, but the greatest and least of int8 have 1. Each word of them starts as
   `initial`. The rest is for results. */
typedef struct {
  int32_t initial, item_bytes, total_bytes, channels, offset, multiplier, shift, zero, low, high;
  float low_f32, high_f32;
} sf_reduction;

/* There are totals for `channels` in each of `results`. Each takes `count` items that are `step`
   apart, and the next result's are `stride` items on. */
typedef struct {
  int32_t channels, count, step, results, stride;
} sf_fold;

typedef void sf_folder(void *totals, const void *input, const sf_fold *fold);

/* Makes `size` results of totals that have each seen `count` items. */
typedef void sf_finisher(void *out, const void *totals, int32_t size, int32_t count,
                         const sf_reduction *reduction);

SF_FUNCTION void sf_start_totals(void *totals, int32_t size, const sf_reduction *reduction) {
  const int32_t initial = reduction->initial, words = (size * reduction->total_bytes + 3) >> 2;
  for (int32_t i = 0; i < words; i += SF_INTS) {
    if (SF_HELIUM) {
      sf_store_s32((int32_t *)totals + i, sf_splat(initial), words - i);
    } else {
      memcpy((int32_t *)totals + i, &initial, 4); /* They may be floats. */
    }
  }
}

/* Defines a folder whose totals are in `lanes` of a `vector`. `next` is of `total` and `x`. */
#define SF_FOLDER(name, item_type, load, total_type, load_total, store, vector, lanes, next) \
  SF_FUNCTION void name(void *totals, const void *input, const sf_fold *fold) {              \
    const int32_t channels = fold->channels, count = fold->count, step = fold->step;         \
    for (int32_t n = 0; n < fold->results; n++) {                                            \
      const item_type *const first = (const item_type *)input + n * fold->stride;            \
      total_type *const own = (total_type *)totals + n * channels;                           \
      for (int32_t c = 0; c < channels; c += lanes) {                                        \
        vector total = load_total(own + c, channels - c);                                    \
        for (int32_t i = 0; i < count; i++) {                                                \
          const vector x = load(first + c + i * step, channels - c);                         \
          total = next;                                                                      \
        }                                                                                    \
        store(own + c, total, channels - c);                                                 \
      }                                                                                      \
    }                                                                                        \
  }

#define SF_INT_FOLDER(name, type, load, combine)                                    \
  SF_FOLDER(name, type, load, int32_t, sf_load_s32, sf_store_s32, sf_ints, SF_INTS, \
            combine(total, x))

#define SF_BYTE_FOLDER(name, combine)                                                     \
  SF_FOLDER(name, int8_t, sf_load_bytes, int8_t, sf_load_bytes, sf_store_bytes, sf_bytes, \
            SF_BYTES, combine(total, x))

#define SF_LOAD_F32(from, left) (*(from))
#define SF_STORE_F32(to, x, left) (*(to) = (x))
#define SF_FLOAT_FOLDER(name, next) \
  SF_FOLDER(name, float, SF_LOAD_F32, float, SF_LOAD_F32, SF_STORE_F32, float, 1, next)

SF_INT_FOLDER(sf_fold_sum_s8, int8_t, sf_load_s8, sf_add_ints)

SF_BYTE_FOLDER(sf_fold_max_s8, sf_max_bytes)

SF_BYTE_FOLDER(sf_fold_min_s8, sf_min_bytes)

SF_INT_FOLDER(sf_fold_sum_s16, int16_t, sf_load_s16, sf_add_ints)

SF_INT_FOLDER(sf_fold_max_s16, int16_t, sf_load_s16, sf_max_ints)

SF_INT_FOLDER(sf_fold_min_s16, int16_t, sf_load_s16, sf_min_ints)

SF_INT_FOLDER(sf_fold_sum_s32, int32_t, sf_load_s32, sf_add_ints)

SF_FLOAT_FOLDER(sf_fold_product_f32, total * x)

SF_FLOAT_FOLDER(sf_fold_sum_f32, total + x)

SF_FLOAT_FOLDER(sf_fold_max_f32, x > total ? x : total)

SF_FLOAT_FOLDER(sf_fold_min_f32, x < total ? x : total)

SF_FUNCTION void sf_finish_total_s8(void *out, const void *totals, int32_t size, int32_t count,
                                    const sf_reduction *reduction) {
  (void)count;
  sf_clamp_bytes((int8_t *)out, (const int8_t *)totals, size, reduction->low, reduction->high);
}

/* Defines a finisher of integers. Its `formula` is of `total`, `count` and the reduction `r`. */
#define SF_FINISHER(name, type, store, formula)                                     \
  SF_FUNCTION void name(void *out, const void *totals, int32_t size, int32_t count, \
                        const sf_reduction *reduction) {                            \
    const sf_reduction r = *reduction; /* a copy, which no store can change */      \
    (void)count;                                                                    \
    for (int32_t i = 0; i < size; i += SF_INTS) {                                   \
      const sf_ints total = sf_load_s32((const int32_t *)totals + i, size - i);     \
      store((type *)out + i, sf_clamp_ints(formula, r.low, r.high), size - i);      \
    }                                                                               \
  }

SF_FINISHER(sf_finish_total_s16, int16_t, sf_store_s16, total)

SF_FINISHER(sf_finish_total_s32, int32_t, sf_store_s32, total)

/* Halves go away from zero. */
SF_INLINE sf_ints sf_average(sf_ints total, int32_t count) {
  const sf_ints sign = total >> 31;
  return sf_add_ints(total, ((count >> 1) ^ sign) - sign) / count;
}

SF_FINISHER(sf_finish_average_s8, int8_t, sf_store_s8, sf_average(total, count))

SF_FINISHER(sf_finish_average_s16, int16_t, sf_store_s16, sf_average(total, count))

/* Of a mean, the multiplier divides by the count. */
SF_INLINE sf_ints sf_rescaled(sf_ints total, int32_t count, const sf_reduction *r) {
  total = sf_add_ints(total, sf_splat((int32_t)((uint32_t)count * (uint32_t)r->offset)));
  total = sf_rescale_ints(total, sf_splat(r->multiplier), sf_splat(r->shift));
  return sf_add_ints(total, sf_splat(r->zero));
}

SF_FINISHER(sf_finish_rescaled_s8, int8_t, sf_store_s8, sf_rescaled(total, count, &r))

SF_FINISHER(sf_finish_rescaled_s16, int16_t, sf_store_s16, sf_rescaled(total, count, &r))

SF_FUNCTION void sf_finish_total_f32(void *out, const void *totals, int32_t size, int32_t count,
                                     const sf_reduction *reduction) {
  const float low = reduction->low_f32, high = reduction->high_f32;
  (void)count;
  for (int32_t i = 0; i < size; i++) {
    ((float *)out)[i] = sf_clamp_f32(((const float *)totals)[i], low, high);
  }
}

SF_FUNCTION void sf_finish_average_f32(void *out, const void *totals, int32_t size,
                                       int32_t count, const sf_reduction *reduction) {
  const float low = reduction->low_f32, high = reduction->high_f32;
  for (int32_t i = 0; i < size; i++) {
    ((float *)out)[i] = sf_clamp_f32(((const float *)totals)[i] / (float)count, low, high);
  }
}

/* Room for totals of any type. */
typedef union {
  int32_t integers[SF_TOTAL_BYTES / 4];
  float reals[SF_TOTAL_BYTES / 4];
} sf_channel_totals;

/* It takes several pixels that are clipped alike at a time, or else some channels of one. */
SF_FUNCTION void sf_pool(const sf_in *in, const sf_out *out, const sf_box *part,
                         const sf_window *window, const sf_reduction *reduction, sf_folder *add,
                         sf_finisher *finish, sf_channel_totals *totals) {
  const int32_t channels = reduction->channels, most = SF_TOTAL_BYTES / reduction->total_bytes;
  const int32_t pixels = sf_max(most / channels, 1);
  sf_fold fold = {0, 0, channels, 0, window->stride[1] * channels};
  sf_patch patch;
  for (int32_t y = part->top; y < part->bottom; y++) {
    sf_move_down(&patch, window, y);
    for (int32_t x = part->left; x < part->right; x += fold.results) {
      uint8_t *const to = (uint8_t *)sf_write(out, y, x);
      fold.results = sf_min(sf_move_across_alike(&patch, x, part->right), pixels);
      fold.count = patch.columns.count;
      for (int32_t c = 0; c < channels; c += most) {
        fold.channels = sf_min(channels - c, most);
        const int32_t size = fold.results * fold.channels, skip = c * reduction->item_bytes;
        sf_start_totals(totals, size, reduction);
        for (int32_t i = 0; i < patch.rows.count; i++) {
          add(totals, (const uint8_t *)sf_patch_row(&patch, in, i) + skip, &fold);
        }
        finish(to + skip, totals, size, patch.rows.count * fold.count, reduction);
      }
    }
  }
}

/* Folds one box of the input into the totals of all channels, as far as it lies in the first `rows`
   and `columns`. A pixel of the grid has all channels `repeats` times. */
SF_FUNCTION void sf_fold_box(void *totals, const sf_in *in, const sf_box *part, int32_t rows,
                             int32_t columns, int32_t repeats, int32_t channels, sf_folder *add) {
  const int32_t count = (sf_min(part->right, columns) - part->left) * repeats;
  const sf_fold fold = {channels, count, channels, 1, 0};
  for (int32_t y = part->top; y < sf_min(part->bottom, rows); y++) {
    add(totals, sf_read(in, y, part->left), &fold);
  }
}

/* A pixel's axes, outermost first, are kept[0], reduced[0], kept[1], ... reduced[2], channels. */
typedef struct {
  int32_t kept[3], reduced[3];
} sf_reduced_axes;

/* `at` counts through the kept axes, and `run` through the first two reduced ones. */
SF_INLINE int32_t sf_run_number(const sf_reduced_axes *axes, int32_t at, int32_t run) {
  const int32_t *const kept = axes->kept, *const reduced = axes->reduced;
  const int32_t outer = at / kept[2] / kept[1] * reduced[0] + run / reduced[1];
  const int32_t middle = (outer * kept[1] + at / kept[2] % kept[1]) * reduced[1] + run % reduced[1];
  return middle * kept[2] + at % kept[2];
}

/* Reduces one pixel of the grid. */
SF_FUNCTION void sf_reduce_pixel(uint8_t *out, const uint8_t *input, const sf_reduced_axes *axes,
                                 const sf_reduction *reduction, sf_folder *add,
                                 sf_finisher *finish) {
  const int32_t channels = reduction->channels, bytes = reduction->item_bytes;
  const int32_t runs = axes->reduced[0] * axes->reduced[1], length = axes->reduced[2];
  const int32_t most = SF_TOTAL_BYTES / reduction->total_bytes;
  sf_fold fold = {0, length, channels, 1, 0};
  sf_channel_totals totals;
  for (int32_t at = 0; at < axes->kept[0] * axes->kept[1] * axes->kept[2]; at++) {
    for (int32_t c = 0; c < channels; c += most) {
      const int32_t count = fold.channels = sf_min(channels - c, most);
      sf_start_totals(&totals, count, reduction);
      for (int32_t run = 0; run < runs; run++) {
        const int32_t first = sf_run_number(axes, at, run) * length * channels + c;
        add(&totals, input + first * bytes, &fold);
      }
      finish(out + (at * channels + c) * bytes, &totals, count, runs * length, reduction);
    }
  }
}

SF_FUNCTION void sf_reduce(const sf_in *in, const sf_out *out, const sf_box *part,
                           const sf_reduced_axes *axes, const sf_reduction *reduction,
                           sf_folder *add, sf_finisher *finish) {
  for (int32_t y = part->top; y < part->bottom; y++) {
    for (int32_t x = part->left; x < part->right; x++) {
      sf_reduce_pixel((uint8_t *)sf_write(out, y, x), (const uint8_t *)sf_read(in, y, x), axes,
                      reduction, add, finish);
    }
  }
}
