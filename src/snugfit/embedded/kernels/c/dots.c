/* Products of a vector with a matrix of int8 that is laid out plainly, by rows or by columns. */

#include "lanes.c"

/* The most totals that exist at once. */
#define SF_DOTS 32

/* Adds the products of `x` with four rows to their `sums`. Returns how many items it has taken,
   which is all but at most three. */
SF_INLINE int32_t sf_dot_four(uint32_t *sums, const int16_t *x, int32_t depth, const int8_t *rows,
                              int32_t step) {
#if SF_HELIUM
  const int8_t *next;
  __asm__(
      "dlstp.16 lr, %[depth]\n"
      "1: vldrh.16 q0, [%[x]], #16\n"
      "add %[next], %[rows], %[step]\n"
      "vldrb.s16 q1, [%[rows]], #8\n"
      "vmladava.s16 %[a], q0, q1\n"
      "vldrb.s16 q1, [%[next]]\n"
      "vmladava.s16 %[b], q0, q1\n"
      "add %[next], %[next], %[step]\n"
      "vldrb.s16 q1, [%[next]]\n"
      "vmladava.s16 %[c], q0, q1\n"
      "add %[next], %[next], %[step]\n"
      "vldrb.s16 q1, [%[next]]\n"
      "vmladava.s16 %[d], q0, q1\n"
      "letp lr, 1b"
      : [a] "+&Te"(sums[0]), [b] "+&Te"(sums[1]), [c] "+&Te"(sums[2]), [d] "+&Te"(sums[3]),
        [x] "+&r"(x), [rows] "+&l"(rows), [next] "=&l"(next)
      : [depth] "r"(depth), [step] "r"(step)
      : "q0", "q1", "lr", "memory");
  return depth;
#else
  for (const int16_t *const end = x + (depth & ~3); x != end; x += 4, rows += 4) {
#if SF_DSP_UNALIGNED
    uint32_t first, second, even, odd, weights;
    memcpy(&first, x, 4);
    memcpy(&second, x + 2, 4);
    __asm__("pkhbt %0, %1, %2, lsl #16" : "=r"(even) : "r"(first), "r"(second));
    __asm__("pkhtb %0, %2, %1, asr #16" : "=r"(odd) : "r"(first), "r"(second));
    SF_UNROLL
    for (int32_t row = 0; row < 4; row++) {
      memcpy(&weights, rows + row * step, 4);
      __asm__ volatile(
          "sxtb16 %[half], %[weights]\n"
          "smlad %[sum], %[half], %[even], %[sum]\n"
          "sxtb16 %[half], %[weights], ror #8\n"
          "smlad %[sum], %[half], %[odd], %[sum]"
          : [sum] "+&r"(sums[row]), [half] "=&r"(first)
          : [weights] "r"(weights), [even] "r"(even), [odd] "r"(odd));
    }
#else
    SF_UNROLL
    for (int32_t row = 0; row < 4; row++) {
      SF_UNROLL
      for (int32_t i = 0; i < 4; i++) sums[row] += (uint32_t)((int32_t)x[i] * rows[row * step + i]);
    }
#endif
  }
  return depth & ~3;
#endif
}

/* Adds to each of `count` totals the product of `x` with a row. Rows are `step` apart. Totals wrap,
   which products with a `depth` up to 256 cannot make them do. */
SF_FUNCTION void sf_dot_rows(int32_t *totals, int32_t count, const int16_t *x, int32_t depth,
                             const int8_t *rows, int32_t step) {
  uint32_t *const all = (uint32_t *)totals;
  const int32_t blocks = count & ~3;
  int32_t done = depth;
  for (int32_t n = 0; n < blocks; n += 4) {
    uint32_t sums[4] = {all[n], all[n + 1], all[n + 2], all[n + 3]};
    done = sf_dot_four(sums, x, depth, rows + n * step, step);
    SF_UNROLL
    for (int32_t i = 0; i < 4; i++) all[n + i] = sums[i];
  }
  for (int32_t n = done < depth ? 0 : blocks; n < count; n++) {
    uint32_t sum = all[n];
    for (int32_t i = n < blocks ? done : 0; i < depth; i++) {
      sum += (uint32_t)((int32_t)x[i] * rows[n * step + i]);
    }
    all[n] = sum;
  }
}

/* The same for columns, which follow one another. The items of each are `step` apart. */
SF_FUNCTION void sf_dot_columns(int32_t *totals, int32_t count, const int16_t *x, int32_t depth,
                                const int8_t *columns, int32_t step) {
  int32_t n = 0;
  for (; n + 4 * SF_INTS <= count; n += 4 * SF_INTS) {
    sf_ints sums[4] = {sf_splat(0), sf_splat(0), sf_splat(0), sf_splat(0)};
    for (int32_t k = 0; k < depth; k++) {
      const int8_t *items = columns + k * step + n;
      const int32_t factor = x[k];
      SF_UNROLL
      for (int32_t i = 0; i < 4; i++) {
        sums[i] = sf_add_product(sums[i], sf_load_s8(items + i * SF_INTS, SF_INTS), factor);
      }
    }
    SF_UNROLL
    for (int32_t i = 0; i < 4; i++) {
      int32_t *const own = totals + n + i * SF_INTS;
      sf_store_s32(own, sf_add_ints(sf_load_s32(own, SF_INTS), sums[i]), SF_INTS);
    }
  }
  for (; n < count; n += SF_INTS) {
    sf_ints sum = sf_splat(0);
    for (int32_t k = 0; k < depth; k++) {
      sum = sf_add_product(sum, sf_load_s8(columns + k * step + n, count - n), x[k]);
    }
    sf_store_s32(totals + n, sf_add_ints(sf_load_s32(totals + n, count - n), sum), count - n);
  }
}

typedef void sf_dotter(int32_t *totals, int32_t count, const int16_t *x, int32_t depth,
                       const int8_t *matrix, int32_t step);

/* A vector has `depth` items, `x_step` apart. Those of the matrix that they meet are `item_step`
   apart, and `step` is the dotter's. */
typedef struct {
  int32_t depth, x_step, x_zero, item_step, step, zero;
} sf_dot_shape;

/* Adds the products of an int8 vector to `count` totals, less both zero points. */
SF_FUNCTION void sf_dot_s8(int32_t *totals, int32_t count, const int8_t *x, const int8_t *matrix,
                           const sf_dot_shape *shape, sf_dotter *dot) {
  const int32_t x_step = shape->x_step, x_zero = shape->x_zero;
  int16_t wide[64];
  for (int32_t first = 0; first < shape->depth; first += 64) {
    const int32_t depth = sf_min(shape->depth - first, 64);
    int32_t sum = 0;
    if (x_step == 1) {
      for (int32_t i = 0; i < depth; i += SF_INTS) {
        sf_store_s16(wide + i, sf_load_s8(x + first + i, depth - i) - x_zero, depth - i);
      }
    } else {
      for (int32_t i = 0; i < depth; i++) wide[i] = (int16_t)(x[(first + i) * x_step] - x_zero);
    }
    dot(totals, count, wide, depth, matrix + first * shape->item_step, shape->step);
    if (!shape->zero) continue;
    for (int32_t i = 0; i < depth; i++) sum += wide[i];
    sum *= -shape->zero;
    for (int32_t n = 0; n < count; n++) totals[n] = sf_wrapping_add(totals[n], sum);
  }
}

SF_INLINE float sf_dot_f32(const float *a, int32_t a_step, const float *b, int32_t b_step,
                           int32_t depth) {
  float sum = 0;
  for (int32_t i = 0; i < depth; i++) sum += a[i * a_step] * b[i * b_step];
  return sum;
}
