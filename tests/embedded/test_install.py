"""The distribution that needs no torch."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from firmware import run
from packaging.requirements import Requirement
from random_networks import random_network
from tflite_files import write

ROOT = Path(__file__).parents[2]
COMMANDS = (
    "emit m.tflite --output . --name net --config c.toml --graphs g --package cmake",
    "plan m.tflite --html plan.html",
    "ops m.tflite",
    "pack p.csv --output s.csv --html pack.html",
)


def requirements(folder):
    return tomllib.loads((folder / "pyproject.toml").read_text())["project"]["dependencies"]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "m.tflite").write_bytes(write(random_network(1, depth=2)))
    (tmp_path / "c.toml").write_text("idx_weights = true")
    (tmp_path / "p.csv").write_text("id,lower,upper,size\na,0,2,4\nb,1,3,4\n")
    return tmp_path


def test_the_commands_import_only_what_the_small_distribution_requires(folder):
    small = requirements(ROOT / "snugfit-embedded")
    assert set(small) < set(requirements(ROOT))
    script = """if True:
        import sys
        from importlib.metadata import packages_distributions
        before = set(sys.modules)
        from snugfit.cli import main
        for line in sys.argv[1:]:
            assert not main(line.split()), line
        roots = {name.partition(".")[0] for name in set(sys.modules) - before}
        known = packages_distributions()
        print(*{it.replace("_", "-") for root in roots for it in known.get(root, ())})
    """
    used = run(folder, sys.executable, "-c", script, *COMMANDS).decode().splitlines()[-1].split()
    required = {it.name for it in map(Requirement, small) if not it.marker or it.marker.evaluate()}
    with_pydantic = {"pydantic-core", "annotated-types", "typing-inspection"}
    assert set(used) <= {"snugfit", *required, *with_pydantic}


@pytest.mark.slow
@pytest.mark.slowest
def test_one_pip_command_installs_it_and_it_lives_beside_the_full_one(folder, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    run(folder, sys.executable, "-m", "venv", "env")
    python = folder / "env/bin/python"

    def pip(*arguments):
        return run(folder, python, "-m", "pip", *arguments).decode()

    def home():
        script = "import snugfit.planner.placement._solver as it; print(it.__file__)"
        return run(folder, python, "-c", script).decode().split(f"site-packages{os.sep}")[1]

    pip("install", ROOT / "snugfit-embedded")
    assert "torch" not in pip("list")
    for command in COMMANDS:
        run(folder, "env/bin/snugfit", *command.split())
    done = subprocess.run([python, "-m", "snugfit", "devices"], capture_output=True, text=True)
    assert "torch is missing" in done.stderr
    pip("install", "--no-deps", ROOT)
    assert home().startswith("snugfit/")
    pip("uninstall", "--yes", "snugfit")
    assert home().startswith("snugfit_embedded/")
    run(folder, python, "-m", "snugfit", *COMMANDS[0].split())
