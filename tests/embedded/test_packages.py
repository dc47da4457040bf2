"""What `--package` writes, in the build systems that it is for."""

from pathlib import Path

import pytest
import yaml
from cortex_m import CORES, GCC
from firmware import run
from programs import program
from random_networks import random_network
from tflite_files import write

from snugfit.cli import main

# Firmware for qemu's mps2-an386, whose output and exit status go through newlib's semihosting.
ARM = "-mcpu=cortex-m4 -mthumb"
LINKED = "--specs=rdimon.specs -Wl,--section-start=.vectors=0"
VECTORS = """
void _start(void);
__attribute__((section(".vectors"), used)) void (*const vectors[])(void) = {
    (void (*)(void))0x20400000, _start};
"""
QEMU = "-machine", CORES["m4"].board, "-display", "none", "-semihosting", "-kernel"
EVERYTHING = "--self-test", "--separate-weights", "--stream-input", "--region", "64KiB"
APPLICATION = '#include "net.h"\nint main(void) { net_begin(net_arena); return 0; }\n'


@pytest.fixture
def emit(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("m.tflite").write_bytes(write(random_network(1, depth=2)))

    def call(kind, *options, output="my model", name="net"):
        command = ["emit", "m.tflite", "--output", output, "--name", name, "--package", kind]
        return main([*command, *options])

    return call


def written(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def cmake(source, *options):
    run(".", program("cmake"), "-S", source, "-B", "build", *options)
    run(".", "cmake", "--build", "build")


def ctest():
    return run("build", "ctest", "--verbose", "--no-tests=error").decode()


@pytest.mark.slow
def test_the_cmake_package_builds_and_passes_its_self_test(emit):
    assert not emit("cmake", *EVERYTHING)
    cmake("my model")
    assert "net: passed 3 runs" in ctest()


@pytest.mark.slow
def test_the_cmake_package_is_cross_compiled_and_tested_in_qemu(emit):
    assert not emit("cmake", "--self-test")
    written({"vectors.c": VECTORS})
    run(".", program(GCC), *ARM.split(), "-c", "vectors.c")
    settings = {
        "SYSTEM_NAME": "Generic",
        "C_COMPILER": GCC,
        "C_FLAGS": ARM,
        "EXE_LINKER_FLAGS": f"{LINKED} {Path('vectors.o').resolve()}",
        "CROSSCOMPILING_EMULATOR": ";".join([program("qemu-system-arm"), *QEMU]),
    }
    cmake("my model", *(f"-DCMAKE_{name}={value}" for name, value in settings.items()))
    assert "net: passed 3 runs" in ctest()


@pytest.mark.slow
def test_two_cmake_packages_drop_into_a_project(emit):
    assert not emit("cmake", *EVERYTHING)
    assert not emit("cmake", output="second", name="test")
    lines = (
        *("cmake_minimum_required(VERSION 3.13)", "project(firmware C)"),
        *('add_subdirectory("my model")', "add_subdirectory(second)", "add_executable(app app.c)"),
        "target_link_libraries(app PRIVATE snugfit::net snugfit::test)",
    )
    written({"CMakeLists.txt": "\n".join(lines), "app.c": f'#include "test.h"\n{APPLICATION}'})
    cmake(".")
    run(".", "build/app")
    assert not Path("build/my model/net_test").exists()


# A board of its own, since Debian has Arduino's cores only for AVR.
_COMPILE = f'{ARM} -Os -c {{includes}} "{{source_file}}" -o'
PLATFORM = {
    "boards.txt": "m4.name=M4\nm4.build.core=bare\nm4.build.board=M4\n",
    "platform.txt": f"""
name=qemu
version=1.0.0
recipe.c.o.pattern={GCC} {_COMPILE} "{{object_file}}"
recipe.cpp.o.pattern={GCC} -fno-exceptions {_COMPILE} "{{object_file}}"
recipe.preproc.macros={GCC} -x c++ -E -CC {_COMPILE} "{{preprocessed_file_path}}"
recipe.ar.pattern=arm-none-eabi-ar rcs "{{archive_file_path}}" "{{object_file}}"
recipe.c.combine.pattern={GCC} {ARM} {LINKED} -u vectors {{object_files}} \
"{{archive_file_path}}" -lm -o "{{build.path}}/sketch.elf"
""",
    "cores/bare/Arduino.h": """
#include <stdio.h>
static struct {
  void begin(long) {}
  void println(const char *text) { puts(text); }
  operator bool() { return true; }
} Serial;
void setup();
""",
    "cores/bare/main.cpp": '#include "Arduino.h"\nint main() { setup(); }\n',
    "cores/bare/vectors.c": VECTORS,
}


@pytest.mark.slow
def test_arduinos_builder_builds_the_library_and_its_sketch_passes(emit):
    assert not emit("arduino", *EVERYTHING, output="libraries/net")
    written({f"hardware/qemu/arm/{name}": text for name, text in PLATFORM.items()})
    Path("build").mkdir()
    builder = program("arduino-builder"), "-fqbn", "qemu:arm:m4", "-tools", ".", "-hardware"
    places = "/usr/share/arduino-builder", "-hardware", "hardware", "-libraries", "libraries"
    sketch = "libraries/net/examples/self_test/self_test.ino"
    run(".", *builder, *places, "-build-path", Path("build").resolve(), sketch)
    assert run(".", program("qemu-system-arm"), *QEMU, "build/sketch.elf") == b"net: passed\n"


# Stands in for Zephyr: it loads a module, and has the commands that ours uses.
ZEPHYR = """
enable_language(C)
add_executable(app)
file(STRINGS prj.conf options REGEX "=y$")
foreach(option ${options})
  string(REPLACE "=y" "" option ${option})
  set(${option} y)
endforeach()
macro(zephyr_library_named name)
  set(library ${name})
  add_library(${name} STATIC)
  target_link_libraries(app PRIVATE ${name} m)
endmacro()
function(zephyr_library_sources)
  target_sources(${library} PRIVATE ${ARGN})
endfunction()
function(zephyr_include_directories)
  target_include_directories(${library} PUBLIC ${ARGN})
endfunction()
add_subdirectory("${EXTRA_ZEPHYR_MODULES}/${MODULE_CMAKE}" module)
"""


@pytest.mark.slow
def test_the_zephyr_module_builds_against_a_stand_in(emit):
    assert not emit("zephyr", *EVERYTHING)
    build = yaml.safe_load(Path("my model/zephyr/module.yml").read_text())["build"]
    assert "\nconfig SNUGFIT_NET\n" in Path("my model", build["kconfig"]).read_text()
    written({"stand_in/ZephyrConfig.cmake": ZEPHYR})
    found = f"-DZephyr_DIR={Path('stand_in').resolve()}", f"-DMODULE_CMAKE={build['cmake']}"
    cmake("my model/self_test", *found)
    assert run(".", "build/app") == b"net: passed 3 runs\n"


@pytest.mark.parametrize(
    ("kind", "script"),
    [("cmake", "CMakeLists.txt"), ("zephyr", "zephyr/Kconfig"), ("arduino", "library.properties")],
)
def test_a_package_replaces_only_its_own_files(emit, capsys, kind, script):
    def contents():
        return {it: it.read_bytes() for it in Path().rglob("*") if it.is_file()}

    assert not emit(kind, "--idx-weights")
    for file in Path("my model").rglob("*.idx"):
        file.write_bytes(file.read_bytes() + b"from another model")
    assert not emit(kind, "--idx-weights", "--separate-weights")
    before = contents()
    assert emit(kind, name="other")
    assert "builds the model net" in capsys.readouterr().err
    assert contents() == before
    Path("my model", script).write_text("# mine")
    before = contents()
    assert emit(kind)
    assert "was not written by snugfit" in capsys.readouterr().err
    assert contents() == before
