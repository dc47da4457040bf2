/* The firmware of digits.py. Its pictures and its answers are files on the computer that runs qemu. */

#include <math.h>
#include <stdio.h>

#include "net.h"

static uint32_t arena[NET_ARENA_BYTES / 4];

static int classify(const float *picture) {
  const long most = (1L << (8 * sizeof(NET_INPUT0_TYPE) - 1)) - 1;
  NET_INPUT0_TYPE *input = net_input(arena, 0);
  for (int i = 0; i < NET_INPUT0_ITEMS; ++i) {
    const long stored = lrintf(picture[i] / NET_INPUT0_SCALE) + NET_INPUT0_ZERO_POINT;
    input[i] = stored > most ? most : stored < -most - 1 ? -most - 1 : stored;
  }
  net_run(arena);
  const NET_OUTPUT0_TYPE *scores = net_output(arena, 0);
  int best = 0;
  for (int i = 1; i < NET_OUTPUT0_ITEMS; ++i) {
    if (scores[i] > scores[best]) best = i;
  }
  return best;
}

int main(void) {
  FILE *pictures = fopen("pictures", "rb"), *classes = fopen("classes", "wb");
  float picture[NET_INPUT0_ITEMS];
  if (!pictures || !classes) return 1;
  while (fread(picture, sizeof picture, 1, pictures)) fputc(classify(picture), classes);
  return fclose(classes) != 0;
}

/* A Cortex-M starts with this stack, at newlib's entry. */
void _start(void);
__attribute__((section(".vectors"), used)) static void (*const vectors[])(void) = {
    (void (*)(void))0x20400000, _start};
