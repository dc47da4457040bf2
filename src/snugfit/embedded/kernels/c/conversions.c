/* From one type to another. */

#include "fixed_point.c"
#include "pixels.c"

/* Integer types are named by their bytes. This one is uint8_t. */
#define SF_UINT8 0

SF_INLINE int32_t sf_load_integer(const void *items, int32_t i, int32_t type) {
  if (type == 1) return ((const int8_t *)items)[i];
  if (type == 2) return ((const int16_t *)items)[i];
  return type == SF_UINT8 ? ((const uint8_t *)items)[i] : ((const int32_t *)items)[i];
}

SF_INLINE void sf_store_integer(void *items, int32_t i, int32_t type, int32_t value) {
  if (type <= 1) {
    ((uint8_t *)items)[i] = (uint8_t)value;
  } else if (type == 2) {
    ((int16_t *)items)[i] = (int16_t)value;
  } else {
    ((int32_t *)items)[i] = value;
  }
}

typedef struct {
  float scale;
  int32_t type, zero, low, high;
} sf_affine_params;

SF_FUNCTION void sf_from_float(const void *from, void *to, int32_t nbytes, const void *params) {
  const sf_affine_params p = *(const sf_affine_params *)params;
  const float low = (float)(p.low - p.zero), high = (float)(p.high - p.zero);
  for (int32_t i = 0; i < nbytes / 4; i++) {
    const float x = ((const float *)from)[i] / p.scale;
    const float steps = x > high ? high : x > low ? x : low; /* NaN is the least */
    /* Twice it, cut to an integer, is odd where it rounds away from zero. */
    const int32_t twice = (int32_t)(2 * steps);
    sf_store_integer(to, i, p.type, twice - twice / 2 + p.zero);
  }
}

SF_FUNCTION void sf_to_float(const void *from, void *to, int32_t nbytes, const void *params) {
  const sf_affine_params p = *(const sf_affine_params *)params;
  for (int32_t i = 0, count = nbytes / sf_max(p.type, 1); i < count; i++) {
    ((float *)to)[i] = (float)(sf_load_integer(from, i, p.type) - p.zero) * p.scale;
  }
}

typedef struct {
  int32_t from_type, from_zero, multiplier, shift, type, zero, low, high;
} sf_convert_params;

SF_FUNCTION void sf_convert(const void *from, void *to, int32_t nbytes, const void *params) {
  const sf_convert_params p = *(const sf_convert_params *)params;
  for (int32_t i = 0, count = nbytes / sf_max(p.from_type, 1); i < count; i++) {
    const int32_t x = (int32_t)((int64_t)sf_load_integer(from, i, p.from_type) - p.from_zero);
    const int32_t y = sf_wrapping_add(sf_rescale(x, p.multiplier, p.shift), p.zero);
    sf_store_integer(to, i, p.type, sf_clamp(y, p.low, p.high));
  }
}

/* CAST has these types too. */
enum { SF_INT64 = 8, SF_BOOL = -1, SF_UINT32 = -4 };

SF_INLINE int32_t sf_type_bytes(int32_t type) { return sf_max(type < 0 ? -type : type, 1); }

/* The arena aligns nothing to 8 bytes. */
SF_INLINE int64_t sf_load_wide(const void *items, int32_t i, int32_t type) {
  int64_t x;
  if (type == SF_UINT32) return ((const uint32_t *)items)[i];
  if (type == SF_BOOL) return ((const uint8_t *)items)[i] != 0;
  if (type != SF_INT64) return sf_load_integer(items, i, type);
  memcpy(&x, (const uint8_t *)items + 8 * i, 8);
  return x;
}

/* Keeps the low bits, or for a bool whether there are any. */
SF_INLINE void sf_store_wide(void *items, int32_t i, int32_t type, int64_t x) {
  if (type == SF_INT64) {
    memcpy((uint8_t *)items + 8 * i, &x, 8);
  } else {
    sf_store_integer(items, i, sf_type_bytes(type), type == SF_BOOL ? x != 0 : (int32_t)x);
  }
}

/* The params of a cast are its integer types, from and to. */
SF_FUNCTION void sf_cast(const void *from, void *to, int32_t nbytes, const void *params) {
  const int32_t old = ((const int32_t *)params)[0], type = ((const int32_t *)params)[1];
  for (int32_t i = 0, count = nbytes / sf_type_bytes(old); i < count; i++) {
    sf_store_wide(to, i, type, sf_load_wide(from, i, old));
  }
}

SF_FUNCTION void sf_cast_to_float(const void *from, void *to, int32_t nbytes, const void *params) {
  const int32_t type = *(const int32_t *)params;
  for (int32_t i = 0, count = nbytes / sf_type_bytes(type); i < count; i++) {
    const int64_t x = sf_load_wide(from, i, type);
    ((float *)to)[i] = x == (int32_t)x ? (float)(int32_t)x : (float)x; /* An FPU does the first. */
  }
}

/* It saturates, and NaN becomes 0. */
SF_FUNCTION void sf_cast_from_float(const void *from, void *to, int32_t nbytes,
                                    const void *params) {
  const int32_t type = *(const int32_t *)params, is_signed = type > 0;
  const int64_t high = (int64_t)(UINT64_MAX >> (64 - 8 * sf_type_bytes(type) + is_signed));
  const int64_t low = is_signed ? -high - 1 : 0;
  const float most = (float)high, least = (float)low;
  for (int32_t i = 0; i < nbytes / 4; i++) {
    const float x = ((const float *)from)[i];
    int64_t y = x >= most ? high : x <= least ? low : 0;
    if (x > least && x < most) y = fabsf(x) < 2147483648.0f ? (int32_t)x : (int64_t)x;
    sf_store_wide(to, i, type, type == SF_BOOL ? x != 0 : y);
  }
}
