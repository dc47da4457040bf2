/* Whether to use Arm's DSP instructions, which work on the parts of a word at once, and Helium,
   which works on vectors of 16 bytes. */

#include "views.c"

/* They give the same results as the plain C that SNUGFIT_PORTABLE asks for. */
#if defined(__ARM_FEATURE_DSP) && defined(__thumb2__) && defined(__GNUC__) && \
    !defined(__ARM_BIG_ENDIAN) && !defined(SNUGFIT_PORTABLE)
#define SF_DSP 1
#else
#define SF_DSP 0
#endif

/* The loops that read int8 tensors by the word also need -munaligned-access, gcc's default. */
#if SF_DSP && defined(__ARM_FEATURE_UNALIGNED)
#define SF_DSP_UNALIGNED 1
#else
#define SF_DSP_UNALIGNED 0
#endif

#if SF_DSP && defined(__ARM_FEATURE_MVE)
#define SF_HELIUM 1
#else
#define SF_HELIUM 0
#endif

/* Unrolls the loop that follows, so that a small array can live in registers. */
#if defined(__clang__) || (defined(__GNUC__) && __GNUC__ >= 8)
#define SF_UNROLL _Pragma("GCC unroll 8")
#else
#define SF_UNROLL
#endif
