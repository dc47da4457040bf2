/* Lets a loop over items be written once: it takes a vector of them at a time with Helium, and
   fewer elsewhere. A load or a store touches only the `left` items that remain. */

#include "dsp.c"
#include "fixed_point.c"

/* SF_INTS numbers of 32 bits. The operators of C work on them. */
#if SF_HELIUM
#define SF_INTS 4
typedef int32_t sf_ints __attribute__((vector_size(16)));
#else
#define SF_INTS 1
typedef int32_t sf_ints;
#endif

/* SF_BYTES numbers of 8 bits. */
#if SF_HELIUM
#define SF_BYTES 16
typedef sf_ints sf_bytes;
#elif SF_DSP_UNALIGNED
#define SF_BYTES 4
typedef uint32_t sf_bytes;
#else
#define SF_BYTES 1
typedef int32_t sf_bytes;
#endif

/* What assembly that sets Helium's predicate changes. clang has no name for that register. */
#if defined(__clang__)
#define SF_PREDICATED "memory"
#else
#define SF_PREDICATED "p0", "memory"
#endif

/* Define a load and a store of items of a type, which Helium names by the bits of a lane. */
#if SF_HELIUM
#define SF_LOAD(name, type, bits, instruction)                                \
  SF_INLINE sf_ints name(const type *from, int32_t left) {                    \
    sf_ints x;                                                                \
    __asm__ volatile("vctp." bits " %2\nvpst\n" instruction bits " %q0, [%1]" \
                     : "=w"(x) : "l"(from), "r"(left) : SF_PREDICATED);       \
    return x;                                                                 \
  }
#define SF_STORE(name, type, bits, instruction)                               \
  SF_INLINE void name(type *to, sf_ints x, int32_t left) {                    \
    __asm__ volatile("vctp." bits " %2\nvpst\n" instruction bits " %q0, [%1]" \
                     : : "w"(x), "l"(to), "r"(left) : SF_PREDICATED);         \
  }
#else
#define SF_LOAD(name, type, bits, instruction) \
  SF_INLINE sf_ints name(const type *from, int32_t left) { return (void)left, *from; }
#define SF_STORE(name, type, bits, instruction) \
  SF_INLINE void name(type *to, sf_ints x, int32_t left) { (void)left, *to = (type)x; }
#endif

SF_LOAD(sf_load_s8, int8_t, "32", "vldrbt.s")

SF_LOAD(sf_load_s16, int16_t, "32", "vldrht.s")

SF_LOAD(sf_load_s32, int32_t, "32", "vldrwt.s")

SF_STORE(sf_store_s8, int8_t, "32", "vstrbt.")

SF_STORE(sf_store_s16, int16_t, "32", "vstrht.")

SF_STORE(sf_store_s32, int32_t, "32", "vstrwt.")

#if SF_BYTES == 4
SF_INLINE sf_bytes sf_load_bytes(const int8_t *from, int32_t left) {
  sf_bytes x = 0;
  if (left >= 4) return memcpy(&x, from, 4), x;
  while (left--) x = x << 8 | (uint8_t)from[left];
  return x;
}
SF_INLINE void sf_store_bytes(int8_t *to, sf_bytes x, int32_t left) {
  if (left >= 4) {
    memcpy(to, &x, 4);
  } else {
    for (; left; left--, x >>= 8) *to++ = (int8_t)x;
  }
}
#else
SF_LOAD(sf_load_bytes, int8_t, "8", "vldrbt.s")
SF_STORE(sf_store_bytes, int8_t, "8", "vstrbt.")
#endif

/* Defines a function of two vectors, by Helium's instruction and by a formula for one lane. */
#if SF_HELIUM
#define SF_LANE_OP(name, instruction, formula)                        \
  SF_INLINE sf_ints name(sf_ints a, sf_ints b) {                      \
    __asm__(instruction " %q0, %q1, %q2" : "=w"(a) : "w"(a), "w"(b)); \
    return a;                                                         \
  }
#else
#define SF_LANE_OP(name, instruction, formula) \
  SF_INLINE sf_ints name(sf_ints a, sf_ints b) { return formula; }
#endif

/* It wraps. */
SF_LANE_OP(sf_add_ints, "vadd.i32", (int32_t)((uint32_t)a + (uint32_t)b))

SF_LANE_OP(sf_max_ints, "vmax.s32", a > b ? a : b)

SF_LANE_OP(sf_min_ints, "vmin.s32", a < b ? a : b)

#if SF_BYTES == 4
SF_INLINE sf_bytes sf_max_bytes(sf_bytes a, sf_bytes b) {
  sf_bytes y;
  __asm__("ssub8 %0, %1, %2\nsel %0, %1, %2" : "=&r"(y) : "r"(a), "r"(b) : "cc");
  return y;
}
SF_INLINE sf_bytes sf_min_bytes(sf_bytes a, sf_bytes b) { return a ^ b ^ sf_max_bytes(a, b); }
#else
SF_LANE_OP(sf_max_bytes, "vmax.s8", a > b ? a : b)
SF_LANE_OP(sf_min_bytes, "vmin.s8", a < b ? a : b)
#endif

SF_INLINE sf_ints sf_splat(int32_t x) {
#if SF_HELIUM
  sf_ints all;
  __asm__("vdup.32 %q0, %1" : "=w"(all) : "r"(x));
  return all;
#else
  return x;
#endif
}

SF_INLINE sf_ints sf_clamp_ints(sf_ints x, int32_t low, int32_t high) {
  return sf_min_ints(sf_max_ints(x, sf_splat(low)), sf_splat(high));
}

/* total + x * factor */
SF_INLINE sf_ints sf_add_product(sf_ints total, sf_ints x, int32_t factor) {
#if SF_HELIUM
  __asm__("vmla.s32 %q0, %q1, %2" : "+w"(total) : "w"(x), "r"(factor));
  return total;
#else
  return total + x * factor;
#endif
}

/* `sf_rescale` in each lane. Helium rounds halves up, so a negative first loses 1. */
#if SF_HELIUM
SF_INLINE sf_ints sf_rescale_ints(sf_ints x, sf_ints multiplier, sf_ints shift) {
  const sf_ints up = sf_max_ints(shift, sf_splat(0)), down = shift - up;
  __asm__("vshl.s32 %q0, %q0, %q1" : "+w"(x) : "w"(up));
  __asm__("vqrdmulh.s32 %q0, %q0, %q1" : "+w"(x) : "w"(multiplier));
  x += (x & down) >> 31;
  __asm__("vrshl.s32 %q0, %q0, %q1" : "+w"(x) : "w"(down));
  return x;
}
#else
#define sf_rescale_ints sf_rescale
#endif

/* `from` may be `to`. */
SF_INLINE void sf_clamp_bytes(int8_t *to, const int8_t *from, int32_t count, int32_t low,
                              int32_t high) {
  const uint32_t spread = SF_BYTES > 1 ? 0x01010101u : 1, kept = SF_BYTES > 1 ? 0xFFu : ~0u;
  const sf_bytes least = (sf_bytes)sf_splat((int32_t)(((uint32_t)low & kept) * spread));
  const sf_bytes most = (sf_bytes)sf_splat((int32_t)(((uint32_t)high & kept) * spread));
  for (int32_t i = 0; i < count; i += SF_BYTES) {
    const sf_bytes x = sf_load_bytes(from + i, count - i);
    sf_store_bytes(to + i, sf_min_bytes(sf_max_bytes(x, least), most), count - i);
  }
}
