/* Ops whose operands say which items to take. An index outside its tensor is moved to the nearest
   one inside, where TFLite Micro stops. */

#include "conversions.c"
#include "lines.c"

SF_INLINE int32_t sf_index(const void *indices, int32_t i, int32_t type, int32_t last) {
  const int64_t index = sf_load_wide(indices, i, type);
  return index < 0 ? 0 : index > last ? last : (int32_t)index;
}

/* The operand is a list of blocks, each of `slices` slices of `run` bytes. `count` slices are
   taken from each block, and `shared` blocks in turn have the same indices. An index has `depth`
   numbers, for axes of these `sizes`. A pixel of the result has `per_pixel` slices. */
typedef struct {
  int32_t slices, run, count, shared, index_type, depth, sizes[8], per_pixel, columns, streams;
} sf_lookup;

/* With `scales`, one for each slice, it makes floats of int8. */
SF_FUNCTION void sf_gather(const sf_in *in, const sf_in *listed, const sf_out *out,
                           const sf_box *part, const sf_lookup *p, const float *scales) {
  const void *indices = sf_read(listed, 0, 0);
  const int32_t run = p->run, length = (part->right - part->left) * p->per_pixel;
  for (int32_t y = part->top; y < part->bottom; y++) {
    const int32_t first = (y * p->columns + part->left) * p->per_pixel;
    const uint8_t *from = (const uint8_t *)sf_read(in, p->streams * y, p->streams * part->left);
    uint8_t *to = (uint8_t *)sf_write(out, y, part->left);
    for (int32_t n = 0; n < length; n++) {
      const int32_t block = (first + n) / p->count;
      const int32_t index = block / p->shared * p->count + (first + n) % p->count;
      int32_t slice = 0;
      for (int32_t axis = 0; axis < p->depth; axis++) {
        const int32_t size = p->sizes[axis];
        slice = slice * size + sf_index(indices, index * p->depth + axis, p->index_type, size - 1);
      }
      const uint8_t *items = from + ((p->streams ? n / p->count : block) * p->slices + slice) * run;
      if (scales) {
        float *reals = (float *)(void *)to + n * run;
        for (int32_t i = 0; i < run; i++) reals[i] = (float)(int8_t)items[i] * scales[slice];
      } else {
        memcpy(to + n * run, items, (size_t)run);
      }
    }
  }
}

/* The update is `runs` runs of `run` bytes. For each axis: its size in the update, its last start,
   and its stride in the result. */
typedef struct {
  int32_t rank, index_type, runs, run, sizes[8], lasts[8], strides[8];
} sf_update;

SF_FUNCTION void sf_update_slice(const sf_in *in, const sf_in *update, const sf_in *starts,
                                 const sf_out *out, const sf_update *p) {
  uint8_t *to = (uint8_t *)sf_write(out, 0, 0);
  sf_keep_bytes(sf_read(in, 0, 0), to, out->pixel_bytes, NULL);
  for (int32_t axis = 0; axis < p->rank; axis++) {
    to += sf_index(sf_read(starts, 0, 0), axis, p->index_type, p->lasts[axis]) * p->strides[axis];
  }
  for (int32_t n = 0; n < p->runs; n++) {
    int32_t offset = 0;
    for (int32_t axis = p->rank - 2, rest = n; rest; rest /= p->sizes[axis--]) {
      offset += rest % p->sizes[axis] * p->strides[axis];
    }
    memcpy(to + offset, (const uint8_t *)sf_read(update, 0, 0) + n * p->run, (size_t)p->run);
  }
}

/* Copies a line, which may overlap its result if it has no gaps. */
SF_FUNCTION void sf_keep_line(const sf_line *line, const void *params) {
  if (line->a_step == line->run) {
    sf_keep_bytes(line->a, line->out, line->count * line->run, params);
  } else {
    sf_copy_line(line, params);
  }
}

/* Copies each item of `a` whose bool in `b` is the param. */
SF_FUNCTION void sf_select_line(const sf_line *line, const void *params) {
  const sf_line it = *line;
  const uint8_t wanted = *(const uint8_t *)params;
  for (int32_t i = 0; i < it.count; i++) {
    const uint8_t *from = (const uint8_t *)it.a + i * it.a_step;
    uint8_t *to = (uint8_t *)it.out + i * it.run;
    if (!((const uint8_t *)it.b)[i * it.b_step] != !wanted) continue;
    for (int32_t byte = 0; byte < it.run; byte++) to[byte] = from[byte];
  }
}

/* The shape that two shapes broadcast to. */
SF_FUNCTION void sf_broadcast_shapes(const sf_in *a, const sf_in *b, const sf_out *out,
                                     int32_t type) {
  const int32_t rank = out->pixel_bytes / type;
  for (int32_t axis = 0; axis < rank; axis++) {
    const int32_t a_axis = axis - rank + a->pixel_bytes / type;
    const int32_t b_axis = axis - rank + b->pixel_bytes / type;
    int64_t size = a_axis < 0 ? 1 : sf_load_wide(sf_read(a, 0, 0), a_axis, type);
    if (size == 1 && b_axis >= 0) size = sf_load_wide(sf_read(b, 0, 0), b_axis, type);
    sf_store_wide(sf_write(out, 0, 0), axis, type, size);
  }
}
