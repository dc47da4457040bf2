/* The innermost loops of products.c with the DSP instructions. */

#include "tiles.c"

/* The most items that are widened to 16 bits at once. */
#define SF_CHUNK 64

/* The items end where the rest begins, so one register serves as their end and reaches the rest:
   twelve are all that every compiler can spare. */
#if SF_DSP && !SF_HELIUM
typedef struct {
  int16_t items[SF_CHUNK];
  uintptr_t from, to, skip, end, both, second, first_item;
} sf_chunk;
#endif

/* Stores four items as two words, and adds them to `sum`. For int4, the even ones come first. */
#if SF_DSP && !SF_HELIUM
SF_INLINE int32_t sf_widen_four(int16_t *to, const uint8_t *from, int32_t sum, int32_t item_bytes,
                                int is_int4) {
  uint32_t u, v;
  memcpy(&u, from, 4);
  if (item_bytes == 1) {
    __asm__("sxtb16 %1, %0, ror #8\nsxtb16 %0, %0" : "+r"(u), "=&r"(v));
  } else {
    memcpy(&v, from + 4, 4);
  }
  if ((item_bytes == 1) != is_int4) {
    __asm__("pkhbt %0, %2, %1, lsl #16\npkhtb %1, %1, %2, asr #16" : "=&r"(u), "+r"(v) : "r"(u));
  }
  memcpy(to, &u, 4);
  memcpy(to + 2, &v, 4);
  __asm__("smlad %0, %1, %3, %0\nsmlad %0, %2, %3, %0" : "+&r"(sum) : "r"(u), "r"(v), "r"(0x10001));
  return sum;
}
#endif

/* Four items times a pair of filters: 8 multiply-adds in 7 instructions, or in 9 with int4. */
#define SF_FOUR_ITEMS(pair, both, second)      \
  "ldrd %[u], %[v], [" pair "], #8\n"          \
  "smlad " both ", %[x], %[u], " both "\n"     \
  "smlad " both ", %[y], %[v], " both "\n"     \
  "sxtb16 %[u], %[u], ror #8\n"                \
  "sxtb16 %[v], %[v], ror #8\n"                \
  "smlad " second ", %[x], %[u], " second "\n" \
  "smlad " second ", %[y], %[v], " second "\n"
#define SF_FOUR_ITEMS_INT4(pair, both, second) \
  "ldr %[v], [" pair "], #4\n"                 \
  "sxtb16 %[u], %[v]\n"                        \
  "sxtb16 %[v], %[v], ror #8\n"                \
  "smlad " both ", %[x], %[u], " both "\n"     \
  "smlad " both ", %[y], %[v], " both "\n"     \
  "bic %[u], %[u], #0x000F000F\n"              \
  "bic %[v], %[v], #0x000F000F\n"              \
  "smlad " second ", %[x], %[u], " second "\n" \
  "smlad " second ", %[y], %[v], " second "\n"

/* `second` shifted by `up` is its share of `both`, and shifted by `down` it is a total. */
#define SF_STORE_PAIR(both, second, up, down) \
  "ldrd %[x], %[y], [%[u]], #8\n"             \
  "add %[x], %[x], " both "\n"                \
  "sub %[x], %[x], " second up "\n"           \
  "add %[y], %[y], " second down "\n"         \
  "strd %[x], %[y], [%[v]], #8\n"

/* Two pairs at a time, or the last pair twice. */
#define SF_CHUNK_LOOP(four_items, up, down)                                                \
  __asm__ volatile(                                                                        \
      "0: ldrd %[both0], %[second0], [%[state], #16]\n"                                    \
      "ldrd %[both1], %[second1], [%[state], #16]\n"                                       \
      "ldr %[items], [%[state], #24]\n"                                                    \
      "1: .rept 2\n"                                                                       \
      "ldrd %[x], %[y], [%[items]], #8\n"                                                  \
      four_items("%[pair0]", "%[both0]", "%[second0]")                                     \
      four_items("%[pair1]", "%[both1]", "%[second1]")                                     \
      ".endr\n"                                                                            \
      "cmp %[items], %[state]\n"                                                           \
      "bne 1b\n"                                                                           \
      "ldrd %[u], %[v], [%[state]]\n" /* from, to */                                       \
      SF_STORE_PAIR("%[both0]", "%[second0]", up, down)                                    \
      SF_STORE_PAIR("%[both1]", "%[second1]", up, down)                                    \
      "strd %[u], %[v], [%[state]]\n"                                                      \
      "ldrd %[x], %[y], [%[state], #8]\n" /* skip, end */                                  \
      "add %[pair0], %[pair0], %[x]\n"                                                     \
      "add %[pair1], %[pair1], %[x]\n"                                                     \
      "sub %[y], %[y], %[v]\n"                                                             \
      "cmp %[y], #8\n"                                                                     \
      "bgt 0b\n"                                                                           \
      "mov %[pair1], %[pair0]\n"                                                           \
      "cmp %[y], #0\n"                                                                     \
      "bgt 0b"                                                                             \
      : [pair0] "+r"(pair0), [pair1] "+r"(pair1), [state] "+r"(state), [items] "=r"(next), \
        [both0] "=r"(both0), [second0] "=r"(second0), [both1] "=r"(both1),                 \
        [second1] "=r"(second1), [x] "=r"(x), [y] "=r"(y), [u] "=r"(u), [v] "=r"(v)        \
      :                                                                                    \
      : "cc", "memory")

/* Adds the products of as many items as fit in a chunk, and returns how many that is. */
#if SF_DSP && !SF_HELIUM
SF_INLINE int32_t sf_multiply_words(const sf_tile *tile, const uint8_t *weights,
                                    const uint8_t *items, int32_t step, int32_t count,
                                    int32_t item_bytes, int is_int4) {
  /* A load of two words must be aligned, so a chunk may start with a zero. */
  const int32_t lead = !is_int4 && (uintptr_t)weights % 4, stride = tile->layer->stride;
  const int32_t taken = sf_min(count, SF_CHUNK - lead), padded = (lead + taken + 7) & ~7;
  sf_chunk chunk;
  int16_t *const first = chunk.items + SF_CHUNK - padded;
  chunk.skip = (uintptr_t)(2 * stride - padded * (is_int4 ? 1 : 2));
  chunk.second = 0;
  chunk.first_item = (uintptr_t)first;
  if (padded > taken) {
    first[0] = 0;
    for (int32_t i = SF_CHUNK - 8; i < SF_CHUNK; i++) chunk.items[i] = 0;
  }
  for (int32_t p = 0; p < tile->pixels; p++) {
    const uint8_t *from = items + p * step;
    int16_t *to = first + lead, *const end = to + (taken & ~3);
    int32_t sum = 0, next, both0, second0, both1, second1, x, y, u, v;
    for (; to != end; to += 4, from += 4 * item_bytes) {
      sum = sf_widen_four(to, from, sum, item_bytes, is_int4);
    }
    for (int32_t i = 0; i < (taken & 3); i++) {
      sum += to[is_int4 && i ? 3 - i : i] = (int16_t)sf_item(from, i, item_bytes);
    }
    chunk.from = (uintptr_t)(tile->from + p * tile->from_pitch);
    chunk.to = (uintptr_t)(tile->totals + p * tile->pitch);
    chunk.end = chunk.to + 4 * (uintptr_t)tile->filters;
    chunk.both = (uintptr_t)(-sum * (is_int4 ? 8 : 128));
    uintptr_t *state = &chunk.from, pair0 = (uintptr_t)weights - 2 * (uintptr_t)lead;
    uintptr_t pair1 = pair0 + (uintptr_t)(tile->filters > 2 ? stride : 0);
    if (is_int4) {
      SF_CHUNK_LOOP(SF_FOUR_ITEMS_INT4, "", ", asr #4");
    } else {
      SF_CHUNK_LOOP(SF_FOUR_ITEMS, ", lsl #8", "");
    }
  }
  return taken;
}
#endif
