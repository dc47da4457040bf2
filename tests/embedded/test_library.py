"""The kernels' C files, as one library."""

import re

from firmware import STRICT, run
from programs import program

from snugfit.embedded.c.library import definitions_for, names


def test_all_of_it_compiles_together(tmp_path):
    """A name that two files define would be taken from the wrong one."""
    text = "\n\n".join(definitions_for(" ".join(names())))
    assert len(re.findall("^SF_FUNCTION", text, re.MULTILINE)) > 50
    (tmp_path / "all.c").write_text(text + "\n")
    run(tmp_path, program("gcc"), *STRICT, "-Wno-unused-function", "-fsyntax-only", "all.c")
