/* The innermost loops of products.c with Helium. They read items where they are, and hold four
   totals in r0, r2, r4 and r12: a sum across a vector can only go to an even register. A load that
   widens needs a low one, so pointers to weights are in r1 and r3. */

#include "tiles.c"

/* Each of these loads a vector of a pair's first weights into q0, and of its second into q1. Each
   byte of q3 is 128. */
#define SF_PAIR_S8(pair)            \
  "vld20.8 {q0, q1}, [" pair "]\n"  \
  "vld21.8 {q0, q1}, [" pair "]!\n" \
  "veor q0, q0, q3\n"
#define SF_PAIR_S16(pair)          \
  "vldrh.16 q0, [" pair "], #16\n" \
  "vmovlt.s8 q1, q0\n"             \
  "veor q0, q0, q3\n"              \
  "vmovlb.s8 q0, q0\n"
#define SF_NIBBLES(bits, rest)         \
  "vshr.s" bits " q1, q0, #4\n"        \
  "vshl.i" bits " q0, q0, #" rest "\n" \
  "veor q0, q0, q3\n"                  \
  "vshr.s" bits " q0, q0, #" rest "\n"
#define SF_PAIR_S8_INT4(pair) "vldrb.8 q0, [" pair "], #16\n" SF_NIBBLES("8", "4")
#define SF_PAIR_S16_INT4(pair) "vldrb.s16 q0, [" pair "], #8\n" SF_NIBBLES("16", "12")

/* Runs one of the loops below, with the instructions for the types of items and of weights. */
#define SF_BY_TYPES(loop)                     \
  if (item_bytes == 1 && !is_int4) {          \
    loop("8", "vldrb.8", SF_PAIR_S8);         \
  } else if (item_bytes == 1) {               \
    loop("8", "vldrb.8", SF_PAIR_S8_INT4);    \
  } else if (!is_int4) {                      \
    loop("16", "vldrh.16", SF_PAIR_S16);      \
  } else {                                    \
    loop("16", "vldrh.16", SF_PAIR_S16_INT4); \
  }

#define SF_DOT_PAIR(bits, first, second)    \
  "vmladava.s" bits " " second ", q1, q2\n" \
  "vmladava.s" bits " " first ", q0, q2\n"

/* One pair of filters at a time, in two pixels: 64 multiply-adds of int8 in 10 instructions. */
#define SF_TWO_PIXELS(bits, load, pair)                                          \
  __asm__ volatile(                                                              \
      "vmov.i8 q3, #128\n"                                                       \
      "0: ldrd %[x], %[y], [%[state]]\n" /* from */                              \
      "ldrd r0, r2, [%[x]], #8\n"                                                \
      "ldrd r4, r12, [%[y]], #8\n"                                               \
      "strd %[x], %[y], [%[state]]\n"                                            \
      "ldrd %[x], %[y], [%[state], #8]\n" /* items */                            \
      "dlstp." bits " lr, %[count]\n"                                            \
      "1:" pair("%[pair0]")                                                      \
      load " q2, [%[x]], #16\n" SF_DOT_PAIR(bits, "r0", "r2")                    \
      load " q2, [%[y]], #16\n" SF_DOT_PAIR(bits, "r4", "r12")                   \
      "letp lr, 1b\n"                                                            \
      "strd r0, r2, [%[to]], #8\n"                                               \
      "strd r4, r12, [%[next]], #8\n"                                            \
      "ldrd r0, r2, [%[state], #16]\n" /* skip, last */                          \
      "cmp %[pair0], r2\n"                                                       \
      "add %[pair0], %[pair0], r0\n"                                             \
      "bne 0b\n"                                                                 \
      "vldrw.32 q0, [%[state]]\n" /* It moves on to the next two pixels. */      \
      "vldrw.32 q1, [%[state], #24]\n"                                           \
      "vadd.i32 q0, q0, q1\n"                                                    \
      "vstrw.32 q0, [%[state]]\n"                                                \
      "ldrd r0, r2, [%[state], #40]\n" /* to_step, end */                        \
      "ldr %[pair0], [%[state], #48]\n"                                          \
      "add %[to], %[to], r0\n"                                                   \
      "add %[next], %[next], r0\n"                                               \
      "cmp %[to], r2\n"                                                          \
      "bne 0b"                                                                   \
      : [pair0] "+r"(pair0), [to] "+r"(to), [next] "+r"(next), [state] "+r"(at), \
        [count] "+r"(count), [x] "=r"(x), [y] "=r"(y)                            \
      :                                                                          \
      : "r0", "r2", "r4", "r12", "lr", "q0", "q1", "q2", "q3", "cc", "memory")

/* Two pairs at a time, or the last pair twice, in one pixel. */
#define SF_ONE_PIXEL(bits, load, pair)                                              \
  __asm__ volatile(                                                                 \
      "vmov.i8 q3, #128\n"                                                          \
      "0: ldrd r0, r2, [%[from]], #8\n"                                             \
      "ldrd r4, r12, [%[from]], #8\n"                                               \
      "ldrd %[x], lr, [%[state]]\n" /* items, count */                              \
      "dlstp." bits " lr, lr\n"                                                     \
      "1:" pair("%[pair0]") load " q2, [%[x]], #16\n" SF_DOT_PAIR(bits, "r0", "r2") \
      pair("%[pair1]") SF_DOT_PAIR(bits, "r4", "r12")                               \
      "letp lr, 1b\n"                                                               \
      "strd r0, r2, [%[to]], #8\n"                                                  \
      "strd r4, r12, [%[to]], #8\n"                                                 \
      "ldrd r0, r2, [%[state], #8]\n" /* skip, end */                               \
      "add %[pair0], %[pair0], r0\n"                                                \
      "add %[pair1], %[pair1], r0\n"                                                \
      "sub r2, r2, %[to]\n"                                                         \
      "cmp r2, #8\n"                                                                \
      "bgt 0b\n"                                                                    \
      "mov %[pair1], %[pair0]\n"                                                    \
      "cmp r2, #0\n"                                                                \
      "bgt 0b"                                                                      \
      : [pair0] "+r"(pair0), [pair1] "+r"(pair1), [from] "+r"(from), [to] "+r"(to), \
        [state] "+r"(at), [x] "=r"(x)                                               \
      :                                                                             \
      : "r0", "r2", "r4", "r12", "lr", "q0", "q1", "q2", "q3", "cc", "memory")

/* Twelve registers are all that every compiler can spare, so the rest of the state is in memory.
   At -O0, gcc brings an operand only to r0 to r6, unless it is told where. */
#if SF_HELIUM
SF_INLINE void sf_multiply_vectors(const sf_tile *tile, const uint8_t *weights, uintptr_t items,
                                   int32_t step, int32_t count, int32_t item_bytes, int is_int4) {
  const int32_t lanes = 16 / item_bytes, stride = tile->layer->stride;
  const int32_t passed = ((count + lanes - 1) & -lanes) * (is_int4 ? 1 : 2);
  const int32_t from_pitch = 4 * tile->from_pitch, pitch = 4 * tile->pitch;
  const int32_t pairs = (tile->filters + 1) >> 1, even = tile->pixels & ~1;
  uintptr_t from = (uintptr_t)tile->from, to = (uintptr_t)tile->totals, x, y;
  if (even) {
    uintptr_t next = to + pitch;
    struct {
      uintptr_t from[2], items[2], skip, last, steps[4], to_step, end, weights;
    } state;
    state.from[0] = from;
    state.from[1] = from + from_pitch;
    state.items[0] = items;
    state.items[1] = items + step;
    state.skip = stride - passed;
    state.last = (uintptr_t)weights + (pairs - 1) * stride + passed;
    state.steps[0] = state.steps[1] = 2 * from_pitch - 8 * pairs;
    state.steps[2] = state.steps[3] = 2 * step;
    state.to_step = 2 * pitch - 8 * pairs;
    state.end = to + even * pitch;
    state.weights = (uintptr_t)weights;
    register uintptr_t pair0 __asm__("r1") = state.weights, at __asm__("r8") = (uintptr_t)&state;
    SF_BY_TYPES(SF_TWO_PIXELS)
    from = state.from[0];
    items = state.items[0];
  }
  if (tile->pixels & 1) {
    const uintptr_t state[] = {items, (uintptr_t)count, (uintptr_t)(2 * stride - passed),
                               to + 8 * pairs};
    const uintptr_t second = (uintptr_t)weights + (pairs > 1 ? stride : 0);
    register uintptr_t pair0 __asm__("r1") = (uintptr_t)weights, pair1 __asm__("r3") = second;
    register uintptr_t at __asm__("r8") = (uintptr_t)state;
    SF_BY_TYPES(SF_ONE_PIXEL)
  }
}
#endif
