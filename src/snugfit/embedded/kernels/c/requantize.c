/* From the totals of a tile to its results. Each filter has a few words of factors. Those that all
   filters share are stored four times, and the others can be read four at a time. */

#include "lanes.c"
#include "tiles.c"

/* Nearly every int8 layer shrinks all its totals at least fourfold. Then its factors are
   `2 * multiplier - 2^32` and `2^(32 + shift)`, and each of the two roundings is the upper word of
   a product. Halves go away from zero, since a negative loses 1 in between. This returns how many
   of the results it has made, and may leave them short of their activation. */
#if SF_HELIUM
SF_INLINE int32_t sf_shrink(int8_t *out, const int32_t *totals, int32_t count,
                            const int32_t *factors, int32_t step, int32_t zero, sf_ints low,
                            sf_ints high) {
  __asm__ volatile(
      "dlstp.32 lr, %[count]\n"
      "1: vld20.32 {q0, q1}, [%[factors]]\n"
      "vld21.32 {q0, q1}, [%[factors]]\n"
      "add %[factors], %[factors], %[step], lsl #4\n"
      "vldrw.32 q2, [%[totals]], #16\n"
      "vrmulh.s32 q0, q2, q0\n"
      "vadd.i32 q0, q0, q2\n"
      "vshr.s32 q2, q0, #31\n"
      "vadd.i32 q0, q0, q2\n"
      "vrmulh.s32 q0, q0, q1\n"
      "vadd.i32 q0, q0, %[zero]\n"
      "vmax.s32 q0, q0, %q[low]\n"
      "vmin.s32 q0, q0, %q[high]\n"
      "vstrb.32 q0, [%[out]], #4\n"
      "letp lr, 1b"
      : [out] "+&l"(out), [totals] "+&r"(totals), [factors] "+&r"(factors)
      : [count] "r"(count), [step] "r"(step), [zero] "r"(zero), [low] "w"(low), [high] "w"(high)
      : "q0", "q1", "q2", "lr", "memory");
  return count;
}
#elif SF_DSP
SF_INLINE int32_t sf_shrink(int8_t *out, const int32_t *totals, int32_t count,
                            const int32_t *factors, int32_t step, int32_t zero, sf_ints low,
                            sf_ints high) {
  int8_t *const end = out + (count & ~3), *next = out;
  int32_t x, y, doubled, power;
  if (next == end) return 0;
  __asm__ volatile(
      "1: .irp at, 0, 16\n"
      "ldrd %[x], %[y], [%[totals]], #8\n"
      "ldrd %[doubled], %[power], [%[factors], #\\at]\n"
      "smmlar %[x], %[x], %[doubled], %[x]\n"
      "add %[x], %[x], %[x], asr #31\n"
      "smmlar %[x], %[x], %[power], %[zero]\n"
      "ldrd %[doubled], %[power], [%[factors], #\\at + 8]\n"
      "smmlar %[y], %[y], %[doubled], %[y]\n"
      "add %[y], %[y], %[y], asr #31\n"
      "smmlar %[y], %[y], %[power], %[zero]\n"
      "ssat %[x], #8, %[x]\n"
      "ssat %[y], #8, %[y]\n"
      "strb %[x], [%[next]], #1\n"
      "strb %[y], [%[next]], #1\n"
      ".endr\n"
      "add %[factors], %[factors], %[step], lsl #4\n"
      "cmp %[next], %[end]\n"
      "bne 1b"
      : [next] "+&r"(next), [totals] "+&r"(totals), [factors] "+&r"(factors), [x] "=&r"(x),
        [y] "=&r"(y), [doubled] "=&r"(doubled), [power] "=&r"(power)
      : [end] "r"(end), [step] "r"(step), [zero] "r"(zero)
      : "cc", "memory");
  if (high - low < 255) sf_clamp_bytes(out, out, count & ~3, low, high);
  return count & ~3;
}
#else
#define sf_shrink(...) 0
#endif

SF_FUNCTION void sf_shrink_s8(const sf_tile *tile, void *out, int32_t out_step) {
  const int32_t step = tile->layer->step, zero = tile->layer->result_zero, count = tile->filters;
  const int32_t low = tile->layer->low, high = tile->layer->high, pitch = tile->from_pitch;
  const int32_t *const factors = tile->factors;
  for (int32_t p = 0, pixels = tile->pixels; p < pixels; p++) {
    int8_t *const to = (int8_t *)out + p * out_step;
    const int32_t *const totals = tile->from + p * pitch;
    int32_t i = sf_shrink(to, totals, count, factors, step, zero, sf_splat(low), sf_splat(high));
    for (; i < count; i++) {
      const int32_t *const factor = factors + i * step;
      int32_t x = totals[i] + (int32_t)(((int64_t)totals[i] * factor[0] + 0x80000000u) >> 32);
      x = (int32_t)(((int64_t)(x + (x >> 31)) * factor[1] + 0x80000000u) >> 32);
      to[i] = (int8_t)sf_clamp(x + zero, low, high);
    }
  }
}

/* Rescales totals by factors that are a multiplier and a shift for each. */
SF_INLINE sf_ints sf_rescale_by(sf_ints totals, const int32_t *factors) {
  sf_ints multiplier, shift;
#if SF_HELIUM
  __asm__("vld20.32 {q0, q1}, [%2]\nvld21.32 {q0, q1}, [%2]\nvmov %q0, q0\nvmov %q1, q1"
          : "=w"(multiplier), "=w"(shift) : "r"(factors) : "q0", "q1", "memory");
#else
  multiplier = factors[0];
  shift = factors[1];
#endif
  return sf_rescale_ints(totals, multiplier, shift);
}

#define SF_REQUANTIZER(name, type, store, rescale)                                             \
  SF_FUNCTION void name(const sf_tile *tile, void *out, int32_t out_step) {                    \
    const int32_t step = tile->layer->step * SF_INTS, low = tile->layer->low;                  \
    const int32_t zero = sizeof(type) == 1 ? tile->layer->result_zero : 0;                     \
    const int32_t high = tile->layer->high;                                                    \
    for (int32_t p = 0; p < tile->pixels; p++) {                                               \
      const int32_t *totals = tile->from + p * tile->from_pitch, *factors = tile->factors;     \
      type *to = (type *)((uint8_t *)out + p * out_step);                                      \
      for (int32_t left = tile->filters;; totals += SF_INTS, factors += step, to += SF_INTS) { \
        const sf_ints x = rescale(sf_load_s32(totals, left), factors);                         \
        store(to, sf_clamp_ints(zero ? sf_add_ints(x, sf_splat(zero)) : x, low, high), left);  \
        if ((left -= SF_INTS) <= 0) break;                                                     \
      }                                                                                        \
    }                                                                                          \
  }

SF_REQUANTIZER(sf_requantize_s8, int8_t, sf_store_s8, sf_rescale_by)

SF_REQUANTIZER(sf_requantize_s16, int16_t, sf_store_s16, sf_rescale_by)

/* `sf_rescale_wide` of a total and a 64-bit bias. Its factors are the multiplier of 16 bits, the
   shift to the right, and two words that hold the bias times the multiplier, and the rounding. */
SF_FUNCTION void sf_requantize_wide_s16(const sf_tile *tile, void *out, int32_t out_step) {
  const int32_t low = tile->layer->low, high = tile->layer->high, words = tile->layer->words;
  for (int32_t p = 0; p < tile->pixels; p++) {
    int16_t *to = (int16_t *)((uint8_t *)out + p * out_step), *const end = to + tile->filters;
    const int32_t *total = tile->from + p * tile->from_pitch, *factor = tile->factors;
    for (; to != end; total += words, factor += 4) {
      uint64_t x = sf_two_words(factor + 2);
      x += words == 1 ? (uint64_t)((int64_t)*total * factor[0])
                      : sf_two_words(total) * (uint32_t)factor[0];
      *to++ = (int16_t)sf_clamp((int32_t)((int64_t)x >> factor[1]), low, high);
    }
  }
}

/* The same for totals of one word, and factors that are scaled up to a shift of 32 or more, which
   is stored less 32. Then only the upper word of the sum counts. */
SF_INLINE sf_ints sf_shrink_by(sf_ints totals, const int32_t *factors) {
#if SF_HELIUM
  __asm__(
      ".irp part, 0, 1, 2, 3\nvld4\\part\\().32 {q0, q1, q2, q3}, [%1]\n.endr\n"
      "vneg.s32 q1, q1\n"
      "vmul.i32 q4, %q0, q0\n"
      "vhadd.u32 q2, q2, q4\n" /* Its top bit is the carry from the lower words. */
      "vmulh.s32 %q0, %q0, q0\n"
      "vshr.u32 q2, q2, #31\n"
      "vadd.i32 q3, q3, q2\n"
      "vadd.i32 %q0, %q0, q3\n"
      "vshl.s32 %q0, %q0, q1"
      : "+w"(totals) : "r"(factors) : "q0", "q1", "q2", "q3", "q4", "memory");
  return totals;
#else
  const uint64_t sum = sf_two_words(factors + 2) + (uint64_t)((int64_t)totals * factors[0]);
  return (int32_t)(sum >> 32) >> factors[1];
#endif
}

SF_REQUANTIZER(sf_shrink_s16, int16_t, sf_store_s16, sf_shrink_by)
