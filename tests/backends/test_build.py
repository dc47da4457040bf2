import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from snugfit import system
from snugfit.backends import build


def test_callers_that_start_together_compile_once(tmp_path, monkeypatch):
    outputs = []

    def compile_slowly(source, output, flags):
        outputs.append(output)
        time.sleep(0.05)
        output.write_text("built")

    monkeypatch.setattr(build, "_compile", compile_slowly)
    monkeypatch.setattr(system, "cache_folder", lambda: tmp_path / "cache")
    (source := tmp_path / "one.cpp").write_text("")
    with ThreadPoolExecutor(4) as threads:
        paths = list(threads.map(lambda _: build.load_built(source, (), Path), range(4)))
    assert [path.read_text() for path in paths] == ["built"] * 4
    assert len(outputs) == 1
    assert list((tmp_path / "cache").iterdir()) == paths[:1]
