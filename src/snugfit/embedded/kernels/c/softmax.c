/* Softmax and its logarithm, along the last axis. */

#include "curves.c"
#include "pixels.c"

typedef struct {
  int32_t depth;
  float beta;
} sf_softmax_params;

SF_FUNCTION void sf_softmax_f32(const void *from, void *to, int32_t nbytes, const void *params) {
  const int32_t depth = ((const sf_softmax_params *)params)->depth;
  const float beta = ((const sf_softmax_params *)params)->beta;
  const float *x = (const float *)from;
  float *y = (float *)to;
  for (; nbytes > 0; nbytes -= 4 * depth, x += depth, y += depth) {
    float most = -FLT_MAX, sum = 0;
    for (int32_t i = 0; i < depth; i++) most = x[i] > most ? x[i] : most;
    for (int32_t i = 0; i < depth; i++) sum += y[i] = expf((x[i] - most) * beta);
    for (int32_t i = 0; i < depth; i++) y[i] /= sum;
  }
}

/* Its params are the depth, the bits of a result, and the last index of the table that follows
   them. That has exp(-d) times 2^31 for an item that is `d` steps below the greatest. */
SF_FUNCTION void sf_softmax_s8(const void *from, void *to, int32_t nbytes, const void *params) {
  const int32_t *header = (const int32_t *)params, *exps = header + 3;
  const int32_t depth = header[0], bits = header[1], last = header[2];
  const int32_t range = (int32_t)1 << (bits - 1);
  for (int32_t first = 0; first < nbytes; first += depth) {
    const int8_t *x = (const int8_t *)from + first;
    int32_t most = INT8_MIN, whole_bits = 0, reciprocal;
    uint64_t sum = 0; /* times 2^19, and at least 1 */
    for (int32_t i = 0; i < depth; i++) most = sf_max(most, x[i]);
    for (int32_t i = 0; i < depth; i++) {
      sum += ((uint32_t)exps[sf_min(most - x[i], last)] + 2048) >> 12;
    }
    for (sum <<= 12; sum >> 32; sum >>= 1) whole_bits++;
    reciprocal = sf_one_over_one_plus((int32_t)(sum & INT32_MAX));
    for (int32_t i = 0; i < depth; i++) {
      const int32_t share = sf_high_multiply(reciprocal, exps[sf_min(most - x[i], last)]);
      const int32_t twice = share >> sf_min(whole_bits + 30 - bits, 31);
      const int32_t y = sf_min(((twice + 1) >> 1) - range, range - 1);
      if (bits == 8) {
        ((int8_t *)to)[first + i] = (int8_t)y;
      } else {
        ((int16_t *)to)[first + i] = (int16_t)y;
      }
    }
  }
}

/* Its params are in halves of words: the depth, a multiplier, and then a shift, the samples of exp
   from -10 to 0, and those of 1 / (1 + x) from 0 to 1. */
SF_FUNCTION void sf_softmax_s16(const void *from, void *to, int32_t nbytes, const void *params) {
  const int16_t *header = (const int16_t *)params, *exps = header + 5, *inverses = exps + 513;
  const int32_t depth = (int32_t)header[0] * 65536 + (uint16_t)header[1];
  const int32_t multiplier = (int32_t)header[2] * 65536 + (uint16_t)header[3], shift = header[4];
  for (int32_t first = 0; first < nbytes / 2; first += depth) {
    const int16_t *x = (const int16_t *)from + first;
    int16_t *y = (int16_t *)to + first;
    int32_t most = INT16_MIN, sum = 0;
    for (int32_t i = 0; i < depth; i++) most = sf_max(most, x[i]);
    for (int32_t i = 0; i < depth; i++) {
      const int32_t exponent = sf_rescale(x[i] - most, multiplier, shift);
      sum += y[i] = sf_sampled_at(exps, sf_clamp(exponent, -65535, 0) + 32767);
    }
    const int32_t bits = 31 - sf_leading_zeros((uint32_t)sum);
    const int32_t digits = (int32_t)((((uint32_t)sum << (30 - bits)) + 8192) >> 14);
    const int32_t inverse = sf_sampled_at(inverses, sf_saturate_s16(digits - 98304));
    for (int32_t i = 0; i < depth; i++) {
      y[i] = (int16_t)sf_min((((y[i] * inverse) >> (bits - 1)) + 1) >> 1, INT16_MAX);
    }
  }
}

SF_FUNCTION void sf_log_softmax_f32(const void *from, void *to, int32_t nbytes,
                                    const void *params) {
  const int32_t depth = *(const int32_t *)params;
  for (int32_t first = 0; first < nbytes / 4; first += depth) {
    const float *x = (const float *)from + first;
    float most = -FLT_MAX, sum = 0;
    for (int32_t i = 0; i < depth; i++) most = x[i] > most ? x[i] : most;
    for (int32_t i = 0; i < depth; i++) sum += expf(x[i] - most);
    sum = logf(sum);
    for (int32_t i = 0; i < depth; i++) ((float *)to)[first + i] = x[i] - most - sum;
  }
}

/* Its params are the depth, a multiplier and a shift from steps to 2^-26ths, the most steps that
   those hold, and then the last index and the table as for sf_softmax_s8. */
SF_FUNCTION void sf_log_softmax_s8(const void *from, void *to, int32_t nbytes, const void *params) {
  const int32_t *header = (const int32_t *)params, *exps = header + 5;
  const int32_t depth = header[0], multiplier = header[1], shift = header[2];
  const int32_t radius = header[3], last = header[4];
  for (int32_t first = 0; first < nbytes; first += depth) {
    const int8_t *x = (const int8_t *)from + first;
    int32_t most = INT8_MIN, halvings = 0;
    uint64_t sum = 0; /* times 2^19, and at least 1 */
    for (int32_t i = 0; i < depth; i++) most = sf_max(most, x[i]);
    for (int32_t i = 0; i < depth; i++) {
      sum += ((uint32_t)exps[sf_min(most - x[i], last)] + 2048) >> 12;
    }
    for (; sum > INT32_MAX; sum >>= 1) halvings++;
    const int32_t logarithm = sf_logarithm((int32_t)sum) + halvings * 46516320; /* log(2) */
    for (int32_t i = 0; i < depth; i++) {
      int32_t y = INT8_MIN;
      if (most - x[i] <= radius) {
        const int64_t below = (int64_t)logarithm - sf_rescale(x[i] - most, multiplier, shift);
        y = sf_clamp(127 - (int32_t)((below + 2097152) >> 22), INT8_MIN, INT8_MAX);
      }
      ((int8_t *)to)[first + i] = (int8_t)y;
    }
  }
}
