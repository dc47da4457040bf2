"""What CMake, Zephyr and Arduino need around a model's C."""

from collections.abc import Callable, Mapping

from snugfit.embedded.c.files import file_text, notice

Files = Mapping[str, str]  # texts by their paths


def packaged(kind: str, name: str, files: Files) -> dict[str, str]:
    """Returns all the files of a package, given the C files."""
    return dict(_WRITERS[kind](name, files))


def _script(name: str, *parts: str) -> str:
    """Returns a file whose comments start with a hash. Its path does not tell its model."""
    return "\n\n".join([f"# {notice(f' for {name}')}", *parts]) + "\n"


def _sources(name: str, files: Files) -> list[str]:
    return sorted(file for file in files if file.endswith(".c") and file != f"{name}_test.c")


def _cmake(name: str, files: Files) -> Files:
    target, option = f"snugfit_{name}", f"SNUGFIT_{name.upper()}_SELF_TEST"
    library = f"""\
cmake_minimum_required(VERSION 3.13)
project({target} LANGUAGES C)

string(COMPARE EQUAL "${{CMAKE_SOURCE_DIR}}" "${{PROJECT_SOURCE_DIR}}" stands_alone)
if(stands_alone AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

add_library({target} STATIC {" ".join(_sources(name, files))})
add_library(snugfit::{name} ALIAS {target})
set_target_properties({target} PROPERTIES C_STANDARD 99)
target_include_directories({target} PUBLIC "${{PROJECT_SOURCE_DIR}}")
if(NOT MSVC AND CMAKE_C_COMPILER_ID MATCHES "^(GNU|Clang)$")
  target_link_libraries({target} PUBLIC m)
endif()"""
    test = f"""\
option({option} "Build the self-test of {name}" ${{stands_alone}})
if({option})
  enable_testing()
  add_executable({name}_test {name}_test.c)
  set_target_properties({name}_test PROPERTIES C_STANDARD 99)
  target_link_libraries({name}_test PRIVATE {target})
  add_test(NAME {name}_self_test COMMAND {name}_test)
endif()"""
    parts = [library, test] if f"{name}_test.c" in files else [library]
    return {**files, "CMakeLists.txt": _script(name, *parts)}


def _zephyr(name: str, files: Files) -> Files:
    symbol = f"SNUGFIT_{name.upper()}"
    sources = " ".join(f"../{file}" for file in _sources(name, files))
    scripts = {
        "zephyr/module.yml": f"""\
name: snugfit_{name}
build:
  cmake: zephyr
  kconfig: zephyr/Kconfig""",
        "zephyr/Kconfig": f"""\
config {symbol}
\tbool "The model {name}"
\tdefault y
\tselect REQUIRES_FULL_LIBC
\thelp
\t  Builds the model that {name}.h declares. It needs libm.""",
        "zephyr/CMakeLists.txt": f"""\
if(CONFIG_{symbol})
  zephyr_library_named(snugfit_{name})
  zephyr_library_sources({sources})
  zephyr_include_directories(..)
endif()""",
    }
    if f"{name}_test.c" in files:
        scripts["self_test/prj.conf"] = f"CONFIG_{symbol}=y\nCONFIG_MAIN_STACK_SIZE=4096"
        scripts["self_test/CMakeLists.txt"] = f"""\
cmake_minimum_required(VERSION 3.20)
get_filename_component(module .. ABSOLUTE)
list(APPEND EXTRA_ZEPHYR_MODULES "${{module}}")
find_package(Zephyr REQUIRED HINTS $ENV{{ZEPHYR_BASE}})
project({name}_self_test)
target_sources(app PRIVATE ../{name}_test.c)"""
    return {**files, **{path: _script(name, text) for path, text in scripts.items()}}


def _arduino(name: str, files: Files) -> Files:
    properties = f"""\
name={name}
version=1.0.0
author=snugfit
maintainer=snugfit
sentence=The model {name}, as C.
paragraph=For boards with 32 bits. {name}.h tells how to run it.
category=Data Processing
url=
architectures=*
includes={name}.h"""
    check = (
        '#if INT_MAX < 2147483647\n#error "this model needs a board whose int has 32 bits"\n#endif'
    )
    sketch = f"""\
extern "C" long {name}_self_test(void);

void setup() {{
  Serial.begin(115200);
  while (!Serial) {{
  }}
  Serial.println({name}_self_test() ? "{name}: FAILED" : "{name}: passed");
}}

void loop() {{}}"""
    found = {f"src/{file}": text for file, text in files.items()}
    found["library.properties"] = _script(name, properties)
    found[f"src/{name}_board.c"] = file_text(["#include <limits.h>", check])
    if test := found.pop(f"src/{name}_test.c", None):
        found[f"examples/self_test/{name}_test.c"] = test
        found["examples/self_test/self_test.ino"] = file_text([f"#include <{name}.h>", sketch])
    return found


_WRITERS: dict[str, Callable[[str, Files], Files]] = {
    "cmake": _cmake,
    "zephyr": _zephyr,
    "arduino": _arduino,
}
