/* BATCH_MATMUL. Each item of a line is the product of the vectors that start at its operands. */

#include "dots.c"
#include "lines.c"

/* `dots` has the vector of `a`, and `b` as its matrix. */
typedef struct {
  sf_dot_shape dots;
  int32_t multiplier, shift, zero;
} sf_matmul_params;

SF_FUNCTION void sf_matmul_f32(const sf_line *line, const void *params) {
  const sf_dot_shape p = ((const sf_matmul_params *)params)->dots;
  for (int32_t i = 0; i < line->count; i++) {
    const float *a = (const float *)line->a + i * (line->a_step / 4);
    const float *b = (const float *)line->b + i * (line->b_step / 4);
    ((float *)line->out)[i] = sf_dot_f32(a, p.x_step, b, p.item_step, p.depth);
  }
}

SF_FUNCTION void sf_matmul_s16(const sf_line *line, const void *params) {
  const sf_matmul_params p = *(const sf_matmul_params *)params;
  for (int32_t i = 0; i < line->count; i++) {
    const int16_t *a = (const int16_t *)line->a + i * (line->a_step / 2);
    const int16_t *b = (const int16_t *)line->b + i * (line->b_step / 2);
    int64_t sum = 0;
    for (int32_t k = 0; k < p.dots.depth; k++) {
      sum += (int64_t)a[k * p.dots.x_step] * b[k * p.dots.item_step];
    }
    const int32_t y = sf_rescale_wide(sum, p.multiplier, p.shift);
    ((int16_t *)line->out)[i] = (int16_t)sf_clamp(y, INT16_MIN, INT16_MAX);
  }
}

SF_FUNCTION void sf_matmul_s8(const sf_line *line, const void *params) {
  const sf_matmul_params *p = (const sf_matmul_params *)params;
  const int32_t multiplier = p->multiplier, shift = p->shift, zero = p->zero;
  const int32_t by_rows = p->dots.item_step == 1;
  /* A line is a row of the product, unless those have one item. */
  const int32_t is_row = line->a_step == 0 && line->b_step == (by_rows ? p->dots.step : 1);
  const int32_t most = is_row ? SF_DOTS : 1;
  for (int32_t first = 0; first < line->count; first += most) {
    const int32_t count = sf_min(line->count - first, most);
    int8_t *out = (int8_t *)line->out + first;
    int32_t totals[SF_DOTS];
    memset(totals, 0, 4 * (size_t)count);
    sf_dot_s8(totals, count, (const int8_t *)line->a + first * line->a_step,
              (const int8_t *)line->b + first * line->b_step, &p->dots,
              by_rows ? sf_dot_rows : sf_dot_columns);
    for (int32_t i = 0; i < count; i += SF_INTS) {
      const sf_ints total = sf_load_s32(totals + i, count - i);
      const sf_ints y = sf_rescale_ints(total, sf_splat(multiplier), sf_splat(shift));
      sf_store_s8(out + i, sf_clamp_ints(sf_add_ints(y, sf_splat(zero)), -128, 127), count - i);
    }
  }
}
