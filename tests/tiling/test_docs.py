from pathlib import Path

from snugfit.capture.rules.__main__ import as_markdown


def test_the_manual_lists_the_rules_that_there_are():
    manual = Path(__file__).parents[2].joinpath("docs/tiling.md").read_text()
    assert f"\n{as_markdown()}\n\n" in manual, "paste in: python -m snugfit.capture.rules"
