/* The products of a depthwise convolution: a list of taps, in each channel of a tile. Its weights
   have a row for each tap. With int4, the low half of a byte comes first. They and the totals have
   room to be taken 8 channels at a time. */

#include "fixed_point.c"
#include "lanes.c"
#include "tiles.c"

/* A tap's offsets in the input and in the weights. One with negative `weights` ends a list. */
typedef struct {
  int32_t input, weights;
} sf_listed_tap;

/* Adds the products of `count` taps. The tile's pixels have their `input` `step` bytes apart. */
typedef void sf_tap_adder(sf_tile *tile, const uint8_t *input, int32_t step,
                          const sf_listed_tap *taps, int32_t count);

/* Each of these loads 8 channels from number `at` on, as 16 bits: items into q0, and weights into
   q1. A `predicate` of "t" loads only the items that exist. */
#define SF_ITEMS_S8(at, predicate) \
  "vldrb" predicate ".s16 q0, [%[x], #" at "]\nvsub.i16 q0, q0, %[zero]\n"
#define SF_ITEMS_S16(at, predicate) "vldrh" predicate ".s16 q0, [%[x], #2 * " at "]\n"
#define SF_WEIGHTS_INT8(at) "vldrb.s16 q1, [%[w], #" at "]\n"
#define SF_WEIGHTS_INT4(at)             \
  "vldrb.u32 q1, [%[w], #" at " / 2]\n" \
  "vsli.32 q1, q1, #12\n"               \
  "vshl.i16 q1, q1, #12\n"              \
  "vshr.s16 q1, q1, #12\n"

/* The totals of even channels are in one vector, and those of odd ones in the next. */
#define SF_EIGHT_PRODUCTS(even, odd)  \
  "vmullb.s16 q2, q0, q1\n"           \
  "vadd.i32 " even ", " even ", q2\n" \
  "vmullt.s16 q3, q0, q1\n"           \
  "vadd.i32 " odd ", " odd ", q3\n"
#define SF_MOVE_TOTALS(how, vectors, where) \
  "v" how "20.32 {" vectors "}, [" where "]\nv" how "21.32 {" vectors "}, [" where "]!\n"

#define SF_TAP_LOOP(before, each, after)                                        \
  __asm__ volatile(                                                             \
      before                                                                    \
      "wls lr, %[count], 2f\n"                                                  \
      "1: ldrd %[x], %[w], [%[tap]], #8\n"                                      \
      "add %[x], %[x], %[input]\n"                                              \
      "add %[w], %[w], %[weights]\n"                                            \
      each                                                                      \
      "le lr, 1b\n"                                                             \
      "2:" after                                                                \
      : [from] "+r"(from), [to] "+r"(to), [tap] "+r"(tap), [input] "+r"(input), \
        [weights] "+r"(weights), [x] "=&r"(x), [w] "=&r"(w)                     \
      : [count] "r"(turns), [zero] "r"(offset), [left] "r"(rest)                \
      : "q0", "q1", "q2", "q3", "q4", "q5", "q6", "q7", "lr", SF_PREDICATED)

/* Takes 16 channels, or else up to 8. */
#define SF_TAP_VECTORS(items, weights)                                                       \
  if (left >= 16) {                                                                          \
    SF_TAP_LOOP(                                                                             \
        SF_MOVE_TOTALS("ld", "q4, q5", "%[from]") SF_MOVE_TOTALS("ld", "q6, q7", "%[from]"), \
        items("0", "") weights("0") SF_EIGHT_PRODUCTS("q4", "q5")                            \
        items("8", "") weights("8") SF_EIGHT_PRODUCTS("q6", "q7"),                           \
        SF_MOVE_TOTALS("st", "q4, q5", "%[to]") SF_MOVE_TOTALS("st", "q6, q7", "%[to]"));    \
  } else {                                                                                   \
    SF_TAP_LOOP(SF_MOVE_TOTALS("ld", "q4, q5", "%[from]") "vctp.16 %[left]\n",               \
                "vpst\n" items("0", "t") weights("0") SF_EIGHT_PRODUCTS("q4", "q5"),         \
                SF_MOVE_TOTALS("st", "q4, q5", "%[to]"));                                    \
  }

/* Adds the products in as many of one pixel's channels as suit the core, and returns how many. */
#if SF_HELIUM
SF_INLINE int32_t sf_add_taps_quickly(int32_t *to, const int32_t *from, int32_t channels,
                                      const uint8_t *input, const uint8_t *weights,
                                      const sf_listed_tap *taps, int32_t count, int32_t zero,
                                      int32_t item_bytes, int is_int4) {
  for (int32_t left = channels; left > 0;) {
    const sf_listed_tap *tap = taps;
    /* A load that widens needs a low register, and at -O0 gcc gives no input a high one. */
    register int32_t x __asm__("r0"), w __asm__("r1"), rest __asm__("r12") = left;
    register int32_t turns __asm__("r8") = count, offset __asm__("r10") = zero;
    if (item_bytes == 1 && !is_int4) {
      SF_TAP_VECTORS(SF_ITEMS_S8, SF_WEIGHTS_INT8)
    } else if (item_bytes == 1) {
      SF_TAP_VECTORS(SF_ITEMS_S8, SF_WEIGHTS_INT4)
    } else if (!is_int4) {
      SF_TAP_VECTORS(SF_ITEMS_S16, SF_WEIGHTS_INT8)
    } else {
      SF_TAP_VECTORS(SF_ITEMS_S16, SF_WEIGHTS_INT4)
    }
    const int32_t taken = left >= 16 ? 16 : 8;
    left -= taken;
    input += taken * item_bytes;
    weights += taken >> is_int4;
  }
  return channels;
}
#elif SF_DSP_UNALIGNED
SF_INLINE int32_t sf_add_taps_quickly(int32_t *to, const int32_t *from, int32_t channels,
                                      const uint8_t *input, const uint8_t *weights,
                                      const sf_listed_tap *taps, int32_t count, int32_t zero,
                                      int32_t item_bytes, int is_int4) {
  /* Twelve registers are all that every compiler can spare, so four of these go to the stack. */
  uintptr_t a = (uintptr_t)taps, b = (uintptr_t)from, c = (uintptr_t)to;
  uintptr_t d = (uintptr_t)(to + (channels & ~3)), tap, x, w, u, v;
  uint32_t offsets = (uint16_t)-zero * 0x10001u;
  (void)count;
  if (item_bytes > 1 || is_int4 || channels < 4) return 0;
  __asm__ volatile(
      "strd %[a], %[b], [sp, #-16]!\n"
      "strd %[c], %[d], [sp, #8]\n"
      "0: ldrd %[tap], %[u], [sp]\n" /* taps, from */
      "ldrd %[a], %[b], [%[u]], #8\n"
      "ldrd %[c], %[d], [%[u]], #8\n"
      "str %[u], [sp, #4]\n"
      "b 2f\n"
      "1: ldr %[x], [%[input], %[x]]\n"
      "ldr %[w], [%[weights], %[w]]\n"
      "sxtab16 %[u], %[offsets], %[x]\n"
      "sxtb16 %[v], %[w]\n"
      "smlabb %[a], %[u], %[v], %[a]\n"
      "smlatt %[c], %[u], %[v], %[c]\n"
      "sxtab16 %[u], %[offsets], %[x], ror #8\n"
      "sxtb16 %[v], %[w], ror #8\n"
      "smlabb %[b], %[u], %[v], %[b]\n"
      "smlatt %[d], %[u], %[v], %[d]\n"
      "2: ldrd %[x], %[w], [%[tap]], #8\n"
      "cmp %[w], #0\n"
      "bge 1b\n"
      "ldrd %[u], %[v], [sp, #8]\n" /* totals, their end */
      "strd %[a], %[b], [%[u]], #8\n"
      "strd %[c], %[d], [%[u]], #8\n"
      "str %[u], [sp, #8]\n"
      "add %[input], %[input], #4\n"
      "add %[weights], %[weights], #4\n"
      "cmp %[u], %[v]\n"
      "bne 0b\n"
      "add sp, sp, #16"
      : [input] "+r"(input), [weights] "+r"(weights), [offsets] "+r"(offsets), [a] "+r"(a),
        [b] "+r"(b), [c] "+r"(c), [d] "+r"(d), [tap] "=r"(tap), [x] "=r"(x), [w] "=r"(w),
        [u] "=r"(u), [v] "=r"(v)
      :
      : "cc", "memory");
  return channels & ~3;
}
#else
#define sf_add_taps_quickly(to, from, channels, input, weights, taps, count, ...) ((void)count, 0)
#endif

/* Adds the products in `lanes` channels from number `c` on, which is even if there are four. */
SF_INLINE void sf_add_taps_plainly(int32_t *to, const int32_t *from, int32_t c, int32_t lanes,
                                   const uint8_t *input, const uint8_t *weights,
                                   const sf_listed_tap *tap, int32_t zero, int32_t item_bytes,
                                   int is_int4) {
  const int32_t odd = lanes == 1 && c % 2;
  int32_t sums[4];
  input += c * item_bytes;
  weights += c >> is_int4;
  SF_UNROLL
  for (int32_t i = 0; i < lanes; i++) sums[i] = from[c + i];
  for (; tap->weights >= 0; tap++) {
    const uint8_t *const x = input + tap->input, *const w = weights + tap->weights;
    SF_UNROLL
    for (int32_t i = 0; i < lanes; i++) {
      const int32_t weight =
          is_int4 ? sf_shift_left(w[i / 2], (i + odd) % 2 ? 24 : 28) >> 28 : (int8_t)w[i];
      sums[i] = sf_wrapping_add(sums[i], (sf_item(x, i, item_bytes) - zero) * weight);
    }
  }
  SF_UNROLL
  for (int32_t i = 0; i < lanes; i++) to[c + i] = sums[i];
}

/* An `sf_tap_adder`, once its last two arguments are constants. */
SF_INLINE void sf_add_taps(sf_tile *tile, const uint8_t *input, int32_t step,
                           const sf_listed_tap *taps, int32_t count, int32_t item_bytes,
                           int is_int4) {
  const int32_t channels = tile->filters, zero = item_bytes == 1 ? tile->layer->zero : 0;
  const uint8_t *const weights = tile->weights;
  const int32_t *from = tile->from;
  int32_t *to = tile->totals;
  for (int32_t left = tile->pixels;; input += step, from += tile->from_pitch, to += tile->pitch) {
    int32_t c = sf_add_taps_quickly(to, from, channels, input, weights, taps, count, zero,
                                    item_bytes, is_int4);
    for (; c + 4 <= channels; c += 4) {
      sf_add_taps_plainly(to, from, c, 4, input, weights, taps, zero, item_bytes, is_int4);
    }
    for (; c < channels; c++) {
      sf_add_taps_plainly(to, from, c, 1, input, weights, taps, zero, item_bytes, is_int4);
    }
    if (!--left) break;
  }
  sf_keep_totals(tile);
}

#define SF_TAP_ADDER(name, item_bytes, is_int4)                            \
  SF_FUNCTION void name(sf_tile *tile, const uint8_t *input, int32_t step, \
                        const sf_listed_tap *taps, int32_t count) {        \
    sf_add_taps(tile, input, step, taps, count, item_bytes, is_int4);      \
  }

SF_TAP_ADDER(sf_add_taps_s8, 1, 0)

SF_TAP_ADDER(sf_add_taps_s8_int4, 1, 1)

SF_TAP_ADDER(sf_add_taps_s16, 2, 0)

SF_TAP_ADDER(sf_add_taps_s16_int4, 2, 1)
