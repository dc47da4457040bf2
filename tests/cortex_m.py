"""Builds an emitted model `net` for a Cortex-M with no operating system, and runs it in qemu."""

import subprocess
from typing import NamedTuple

import numpy as np

STRICT = "-std=c99", "-Wall", "-Wextra", "-Wpedantic", "-Werror"
GCC = "arm-none-eabi-gcc"
CLANG = "--target=arm-none-eabi", "-fshort-enums", "-isystem", "/usr/include/newlib"
PORTABLE = "-DSNUGFIT_PORTABLE"
ICOUNT_SHIFT = 7  # qemu's clock moves 2**7 ns for each instruction


class Core(NamedTuple):
    flags: tuple[str, ...]
    board: str
    constants: int  # the start of 2 MiB for them; code has the first 512 KiB
    ram: int  # the start of 4 MiB
    counter: int  # the address of one that runs freely
    tick_ns: int


_THUMB = "-mthumb", "-mfloat-abi=hard"
_FPU = "-mfpu=fpv4-sp-d16"
CORES = {
    "m4": Core(("-mcpu=cortex-m4", *_THUMB, _FPU), "mps2-an386", 2**21, 0x20000000, 0x40028018, 40),
    "m7": Core(("-mcpu=cortex-m7", *_THUMB), "mps2-an500", 2**21, 0x20000000, 0x40028018, 40),
    "m55": Core(("-mcpu=cortex-m55", *_THUMB), "mps3-an547", 2**24, 0x21000000, 0x49302018, 50),
}

MEMORY_MAP = """
MEMORY {{
  FLASH : ORIGIN = 0, LENGTH = 512K
  CONSTANTS : ORIGIN = {constants}, LENGTH = 2M
  RAM : ORIGIN = {ram}, LENGTH = 4M
}}
SECTIONS {{
  .text : {{ KEEP(*(.vectors)) *(.text*) }} > FLASH
  .ARM.exidx : {{ *(.ARM.exidx*) }} > FLASH
  .rodata : {{ *(.rodata*) }} > CONSTANTS
  .data : {{ *(.data*) *(.bss*) }} > RAM
}}
"""
# Comes before a `main`, which reads the file "inputs" and writes the file "outputs".
BOARD = """
#include <stdint.h>
#include <string.h>

#define TICKS (*(volatile uint32_t *)COUNTER)
enum { OPEN = 1, WRITE = 5, READ = 6, EXIT = 0x18, DONE = 0x20026, FAILED = 0x20023, PAGE = 4096 };
static uint32_t inputs_file, outputs_file;
int main(void);

static uint32_t host(uint32_t request, uint32_t a, uint32_t b, uint32_t c) {
  const uint32_t words[] = {a, b, c};
  register uint32_t r0 __asm__("r0") = request;
  register uint32_t r1 __asm__("r1") = request == EXIT ? a : (uint32_t)words;
  __asm__ volatile("bkpt 0xab" : "+r"(r0) : "r"(r1), "m"(words) : "memory");
  return r0;
}

/* Returns whether there were that many bytes left. */
static int take(void *to, uint32_t nbytes) {
  return !host(READ, inputs_file, (uint32_t)to, nbytes);
}

static void give(const void *from, uint32_t nbytes) {
  host(WRITE, outputs_file, (uint32_t)from, nbytes);
}

/* Makes any access to a page a fault. It can be called eight times. */
void forbid(const void *page) {
  static uint32_t region;
  volatile uint32_t *const mpu = (volatile uint32_t *)0xE000ED94;
  mpu[1] = region++;
  mpu[2] = (uint32_t)page;
#if __ARM_ARCH >= 8 /* has no region without access, but faults where two overlap */
  mpu[3] = ((uint32_t)page + PAGE - 32) | 1;
  mpu[1] = region++;
  mpu[2] = (uint32_t)page;
  mpu[3] = ((uint32_t)page + PAGE - 32) | 1;
#else
  mpu[3] = 11 << 1 | 1;
#endif
  mpu[0] = 5;
}

static void fault(void) { host(EXIT, FAILED, 0, 0); }

static void start(void) {
  *(volatile uint32_t *)0xE000ED88 |= 0xF << 20; /* turns the FPU and Helium on */
  __asm__ volatile("dsb\\nisb");
  inputs_file = host(OPEN, (uint32_t)"inputs", 1, 6);
  outputs_file = host(OPEN, (uint32_t)"outputs", 5, 7);
  host(EXIT, main() ? FAILED : DONE, 0, 0);
}

__attribute__((section(".vectors"), used)) static void (*const vectors[])(void) = {
    (void (*)(void))STACK, start, fault, fault};
"""
# After each run's outputs, it writes the counter's ticks and the bytes of stack that were touched.
# The arena ends at a forbidden page in one run, and starts after one in the next.
MAIN = """
#include "net.h"

enum { PAINTED = 2048, ROOM = (NET_ARENA_BYTES + PAGE - 1) / PAGE * PAGE };
static const uint32_t input_bytes[] = {INPUT_BYTES}, output_bytes[] = {OUTPUT_BYTES};
static uint8_t pages[PAGE + ROOM + PAGE] __attribute__((aligned(PAGE)));

int main(void) {
  uint8_t *const first = pages + PAGE, *const last = first + ROOM - NET_ARENA_BYTES, *arena = last;
  volatile uint32_t *stack;
  __asm__ volatile("mov %0, sp" : "=r"(stack));
  forbid(pages);
  forbid(first + ROOM);
  memset(arena, 0x5a, NET_ARENA_BYTES);
  RESET;
  for (;; arena = memmove(arena == last ? first : last, arena, NET_ARENA_BYTES)) {
    uint32_t used[2];
    int depth = PAINTED;
    for (unsigned i = 0; i < sizeof input_bytes / 4; i++) {
      if (!take(net_input(arena, i), input_bytes[i])) return 0;
    }
    for (int i = 1; i <= PAINTED; i++) stack[-i] = 0xDEADBEEF;
    const uint32_t before = TICKS;
    net_run(arena);
    used[0] = TICKS - before;
    while (depth && stack[-depth] == 0xDEADBEEF) depth--;
    used[1] = 4 * depth;
    for (unsigned i = 0; i < sizeof output_bytes / 4; i++) {
      give(net_output(arena, i), output_bytes[i]);
    }
    give(used, sizeof used);
  }
}
"""


class Run(NamedTuple):
    outputs: list  # an array for each output
    instructions: int
    stack_bytes: int  # of all functions together


class Build(NamedTuple):
    runs: list[Run]
    flash_bytes: int  # of the model's code and constants
    largest_frame: int


def run_on(core, folder, network, inputs, flags=("-O2",), compiler=GCC):
    """`folder` has net.c and net.h, and `inputs` has a list of arrays for each run. It fails if
    the model touches memory next to its arena."""
    has_state = "net_reset" in (folder / "net.h").read_text()
    settings = (
        f"-DINPUT_BYTES={','.join(str(it.nbytes) for it in network.inputs)}",
        f"-DOUTPUT_BYTES={','.join(str(it.nbytes) for it in network.outputs)}",
        f"-DRESET={'net_reset(arena)' * has_state}",
    )
    compile_for(core, folder, flags, compiler)
    given = b"".join(x.tobytes() for run in inputs for x in run)
    written = run_main(core, folder, MAIN, given, "net.o", *settings)
    fields = [(f"{at}", it.dtype, it.shape) for at, it in enumerate(network.outputs)]
    records = np.frombuffer(written, [*fields, ("ticks", "u4"), ("stack", "u4")])
    assert len(records) == len(inputs)
    runs = [
        Run(outputs, instructions_in(core, ticks), int(stack)) for *outputs, ticks, stack in records
    ]
    frames = [int(line.split("\t")[1]) for line in (folder / "net.su").read_text().splitlines()]
    return Build(runs, int(call(folder, "arm-none-eabi-size", "net.o").split()[6]), max(frames))


def compile_for(core, folder, flags=("-O2",), compiler=GCC):
    """Makes net.o of net.c."""
    flags = (*CLANG, *flags) if "clang" in compiler else flags
    call(folder, compiler, *CORES[core].flags, *STRICT, *flags, "-fstack-usage", "-c", "net.c")


def run_main(core, folder, main, given, *arguments):
    """Runs the C of a `main` that may `take` the bytes `given`, and returns those that it gives.
    `arguments` are more files and flags for gcc. It fails unless `main` returns 0."""
    it = CORES[core]
    (folder / "board.c").write_text(BOARD + main)
    (folder / "board.ld").write_text(MEMORY_MAP.format(**it._asdict()))
    (folder / "inputs").write_bytes(given)
    settings = f"-DCOUNTER={it.counter}", f"-DSTACK={it.ram + 2**22}"
    linked = "-nostartfiles", "-Tboard.ld", "board.c", *arguments, "-lm", "-o", "board.elf"
    call(folder, GCC, *it.flags, "-O1", *settings, *linked)
    board = "-machine", it.board, "-nodefaults", "-display", "none", "-semihosting"
    clock = "-icount", f"shift={ICOUNT_SHIFT}"
    call(folder, "qemu-system-arm", *board, *clock, "-kernel", "board.elf")
    return (folder / "outputs").read_bytes()


def instructions_in(core, ticks):
    return round(int(ticks) * CORES[core].tick_ns / 2**ICOUNT_SHIFT)


def call(folder, *command):
    limited = "timeout", "100", *command  # which also ends a compiler's children
    done = subprocess.run(limited, cwd=folder, capture_output=True, text=True)
    assert not done.returncode, f"{command[0]} failed:\n{done.stdout}{done.stderr}"
    return done.stdout
