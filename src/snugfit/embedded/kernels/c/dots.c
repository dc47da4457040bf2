/* Products of a vector with a matrix of int8 that is laid out plainly, by rows or by columns. */

#include "dsp.c"
#include "fixed_point.c"

/* The most totals that exist at once. */
#define SF_DOTS 32

SF_INLINE int32_t sf_dot_row(const int16_t *x, const int8_t *row, int32_t depth) {
  int32_t sum = 0;
#if SF_HELIUM
  __asm__(
      "wlstp.16 lr, %[depth], 2f\n"
      "1: vldrh.16 q0, [%[x]], #16\n"
      "vldrb.s16 q1, [%[row]], #8\n"
      "vmladava.s16 %[sum], q0, q1\n"
      "letp lr, 1b\n"
      "2:"
      : [sum] "+&Te"(sum), [x] "+&r"(x), [row] "+&l"(row)
      : [depth] "r"(depth)
      : "q0", "q1", "lr", "memory");
#else
  for (int32_t i = 0; i < depth; i++) sum += (int32_t)x[i] * row[i];
#endif
  return sum;
}

/* Adds the products of four items with four rows to their `sums`. */
SF_INLINE void sf_dot_block(int32_t *sums, const int16_t *x, const int8_t *rows, int32_t step) {
#if SF_DSP_UNALIGNED
  uint32_t first, second, even, odd, weights;
  memcpy(&first, x, 4);
  memcpy(&second, x + 2, 4);
  __asm__("pkhbt %0, %1, %2, lsl #16" : "=r"(even) : "r"(first), "r"(second));
  __asm__("pkhtb %0, %2, %1, asr #16" : "=r"(odd) : "r"(first), "r"(second));
  SF_UNROLL
  for (int32_t row = 0; row < 4; row++, rows += step) {
    memcpy(&weights, rows, 4);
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
    for (int32_t i = 0; i < 4; i++) sums[row] += (int32_t)x[i] * rows[row * step + i];
  }
#endif
}

/* Adds to each of `count` totals the product of `x` with a row. Rows are `step` apart. With a
   `depth` up to 256, no product overflows. */
SF_FUNCTION void sf_dot_rows(int32_t *totals, int32_t count, const int16_t *x, int32_t depth,
                             const int8_t *rows, int32_t step) {
  const int32_t blocks = SF_HELIUM ? 0 : count & ~3, done = depth & ~3;
  for (int32_t n = 0; n < blocks; n += 4) {
    const int8_t *weights = rows + n * step;
    int32_t sums[4] = {0, 0, 0, 0};
    for (const int16_t *next = x; next != x + done; next += 4, weights += 4) {
      sf_dot_block(sums, next, weights, step);
    }
    SF_UNROLL
    for (int32_t i = 0; i < 4; i++) totals[n + i] = sf_wrapping_add(totals[n + i], sums[i]);
  }
  for (int32_t n = done < depth ? 0 : blocks; n < count; n++) {
    const int32_t first = n < blocks ? done : 0;
    const int32_t sum = sf_dot_row(x + first, rows + n * step + first, depth - first);
    totals[n] = sf_wrapping_add(totals[n], sum);
  }
}

/* The same for columns, which follow one another. The items of each are `step` apart. */
SF_FUNCTION void sf_dot_columns(int32_t *totals, int32_t count, const int16_t *x, int32_t depth,
                                const int8_t *columns, int32_t step) {
  int32_t n = 0;
  for (; n + 4 <= count; n += 4) {
    int32_t sums[4] = {0, 0, 0, 0};
    for (int32_t k = 0; k < depth; k++) {
      SF_UNROLL
      for (int32_t i = 0; i < 4; i++) sums[i] += (int32_t)x[k] * columns[k * step + n + i];
    }
    SF_UNROLL
    for (int32_t i = 0; i < 4; i++) totals[n + i] = sf_wrapping_add(totals[n + i], sums[i]);
  }
  for (; n < count; n++) {
    int32_t sum = 0;
    for (int32_t k = 0; k < depth; k++) sum += (int32_t)x[k] * columns[k * step + n];
    totals[n] = sf_wrapping_add(totals[n], sum);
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
    for (int32_t i = 0; i < depth; i++) wide[i] = (int16_t)(x[(first + i) * x_step] - x_zero);
    dot(totals, count, wide, depth, matrix + first * shape->item_step, shape->step);
    if (!shape->zero) continue;
    for (int32_t i = 0; i < depth; i++) sum -= wide[i] * shape->zero;
    for (int32_t n = 0; n < count; n++) totals[n] = sf_wrapping_add(totals[n], sum);
  }
}

SF_INLINE float sf_dot_f32(const float *a, int32_t a_step, const float *b, int32_t b_step,
                           int32_t depth) {
  float sum = 0;
  for (int32_t i = 0; i < depth; i++) sum += a[i * a_step] * b[i * b_step];
  return sum;
}
