"""What Linux says about this process."""

import contextlib
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def status(field):
    rows = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    number, *unit = rows[field].split()
    return int(number) * (1024 if unit else 1)


def reset_high_water_mark():
    Path("/proc/self/clear_refs").write_text("5")


def open_files(under="", process="self"):
    found = []
    for link in Path(f"/proc/{process}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            found.append(str(link.readlink()))
    return [name for name in found if name.startswith(str(under))]


def in_a_new_process(code, **environment):
    command = [sys.executable, "-c", textwrap.dedent(code)]
    done = subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr
    return done
