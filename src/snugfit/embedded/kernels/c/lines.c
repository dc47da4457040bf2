/* Nests of loops that walk a result and one or two operands, each with its own steps. */

#include "views.c"

#define SF_MOST_LOOPS 5

/* Loops over some of a result, for each of its rows. They are listed innermost first, and the
   count of the last is for one column. Offsets and steps are in bytes. */
typedef struct {
  int32_t top, bottom, left, right; /* the pixels that it touches */
  int32_t offset;                   /* within the first of them */
  int32_t run;                      /* the bytes of one turn of the innermost loop */
  int32_t depth, counts[SF_MOST_LOOPS], steps[SF_MOST_LOOPS];
} sf_nest;

/* How an operand follows a nest. It starts `offset` bytes after its pixel at `row` and `column`.
   For each row of the result it moves by `row_step` rows if it streams, or else by `row_bytes`.
   Columns are alike. */
typedef struct {
  int32_t row, column, offset;
  int32_t row_step, row_bytes, column_step, column_bytes;
  int32_t steps[SF_MOST_LOOPS];
} sf_track;

/* An innermost loop. */
typedef struct {
  const void *a, *b;
  void *out;
  int32_t a_step, b_step, out_step, count, run;
} sf_line;

typedef void sf_line_maker(const sf_line *line, const void *params);

SF_INLINE const uint8_t *sf_follow(const sf_in *in, const sf_track *track, int32_t y, int32_t x) {
  const void *pixel =
      sf_read(in, track->row + y * track->row_step, track->column + x * track->column_step);
  return (const uint8_t *)pixel + (track->offset + y * track->row_bytes + x * track->column_bytes);
}

/* Calls `make` for each line of a nest that is within `part`. */
SF_FUNCTION void sf_each_line(const sf_in *a, const sf_track *a_track, const sf_in *b,
                              const sf_track *b_track, const sf_out *out, const sf_nest *nest,
                              const sf_box *part, sf_line_maker *make, const void *params) {
  const int32_t left = sf_max(part->left, nest->left);
  const int32_t width = sf_min(part->right, nest->right) - left;
  const int32_t bottom = sf_min(part->bottom, nest->bottom);
  int32_t lines = nest->depth > 1 ? width : 1;
  sf_line line;
  if (width <= 0) return;
  for (int32_t loop = 1; loop < nest->depth; loop++) lines *= nest->counts[loop];
  line.a_step = a_track->steps[0];
  line.b_step = b_track->steps[0];
  line.out_step = nest->steps[0];
  line.count = nest->counts[0] * (nest->depth > 1 ? 1 : width);
  line.run = nest->run;
  for (int32_t y = sf_max(part->top, nest->top); y < bottom; y++) {
    const uint8_t *a_row = sf_follow(a, a_track, y - nest->top, left - nest->left);
    const uint8_t *b_row = sf_follow(b, b_track, y - nest->top, left - nest->left);
    uint8_t *out_row = (uint8_t *)sf_write(out, y, left) + nest->offset;
    for (int32_t n = 0; n < lines; n++) {
      int32_t a_at = 0, b_at = 0, out_at = 0;
      for (int32_t loop = 1, rest = n; rest; loop++) {
        const int32_t outer = loop + 1 < nest->depth ? rest / nest->counts[loop] : 0;
        const int32_t turn = rest - outer * nest->counts[loop];
        a_at += turn * a_track->steps[loop];
        b_at += turn * b_track->steps[loop];
        out_at += turn * nest->steps[loop];
        rest = outer;
      }
      line.a = a_row + a_at;
      line.b = b_row + b_at;
      line.out = out_row + out_at;
      make(&line, params);
    }
  }
}

SF_INLINE int32_t sf_is_one_byte(const uint8_t *bytes, int32_t count) {
  while (--count && bytes[count] == *bytes) continue;
  return !count;
}

SF_FUNCTION void sf_copy_line(const sf_line *line, const void *params) {
  const uint8_t *from = (const uint8_t *)line->a;
  uint8_t *to = (uint8_t *)line->out;
  const int32_t from_step = line->a_step, to_step = line->out_step;
  const int32_t count = line->count, run = line->run;
  (void)params;
  if (to_step == run && from_step == run) {
    memcpy(to, from, (size_t)(count * run));
  } else if (to_step == run && from_step == 0 && sf_is_one_byte(from, run)) {
    memset(to, *from, (size_t)(count * run));
  } else if (run == 1) {
    for (int32_t i = 0; i < count; i++) to[i * to_step] = from[i * from_step];
  } else if (run == 2) { /* With a size that it knows, a compiler makes no call. */
    for (int32_t i = 0; i < count; i++) memcpy(to + i * to_step, from + i * from_step, 2);
  } else if (run == 4) {
    for (int32_t i = 0; i < count; i++) memcpy(to + i * to_step, from + i * from_step, 4);
  } else {
    for (int32_t i = 0; i < count; i++) memcpy(to + i * to_step, from + i * from_step, (size_t)run);
  }
}

SF_FUNCTION void sf_copy(const sf_in *in, const sf_track *track, const sf_out *out,
                         const sf_nest *nest, const sf_box *part) {
  sf_each_line(in, track, in, track, out, nest, part, sf_copy_line, NULL);
}

/* Copies a nest of two loops with the outer one inside, since a short line is mostly overhead. */
SF_FUNCTION void sf_copy_across(const sf_in *in, const sf_track *track, const sf_out *out,
                                const sf_nest *nest, const sf_box *part) {
  sf_nest outer = *nest;
  sf_track along = *track;
  outer.depth = 1;
  outer.counts[0] = nest->counts[1];
  outer.steps[0] = nest->steps[1];
  along.steps[0] = track->steps[1];
  for (int32_t i = 0; i < nest->counts[0]; i++) {
    sf_each_line(in, &along, in, &along, out, &outer, part, sf_copy_line, NULL);
    outer.offset += nest->steps[0];
    along.offset += track->steps[0];
  }
}
