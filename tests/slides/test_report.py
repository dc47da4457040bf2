"""The report of a study: its content, and in headless Chromium its looks."""

import re
from dataclasses import replace

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright
from programs import program
from study_reports import TASKS, report, result

from benchmarks import cohorts
from snugfit.slides import metrics
from snugfit.slides.report import Member, Picture, Report, Result, Series, render, write_report
from snugfit.slides.report.cohort import cohort_table

NAMES = [
    "<script>alert(1)</script>",
    '"><img src=x onerror=alert(1)>',
    "_$\\alpha$ {{ 7*7 }} &amp;  腫瘍",
    "x" * 300,
]


@pytest.fixture(scope="module")
def browser():
    path = program("chromium", "chromium-browser", "google-chrome")
    quiet = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=quiet)


@pytest.fixture
def show(browser, tmp_path):
    """Opens a report from its file. The test fails on any other request, and on any message."""
    context = browser.new_context(viewport={"width": 1366, "height": 768}, offline=True)
    tab, file, faults = context.new_page(), tmp_path / "report.html", []
    tab.on("request", lambda it: it.url == file.as_uri() or faults.append(it.url))
    tab.on("console", lambda it: faults.append(it.text))
    tab.on("dialog", lambda it: faults.append(it.message) or it.dismiss())

    def show(content):
        write_report(file, content)
        tab.goto(file.as_uri())
        assert tab.evaluate("[...document.images].every(it => it.naturalWidth > 0)")
        return tab

    yield show
    context.close()
    assert not faults


def overflows(tab):
    return tab.evaluate("document.documentElement.scrollWidth > innerWidth")


@pytest.mark.slow
def test_every_kind_of_task_is_shown_and_prints(show):
    content = report([result(label, 24, sites=("Leeds", "Lyon")) for label in TASKS])
    tab = show(content)
    for number, it in enumerate(content.results, 1):
        section = tab.locator(f"#result-{number}")
        values = section.locator(".figures tbody td:nth-child(2)").all_inner_texts()
        assert values == [*map(str, it.scores.figures.values())]
        assert section.locator(".groups tbody th").all_inner_texts() == ["Leeds", "Lyon", "all"]
        headline = next(iter(it.scores.figures))
        expect(section.locator(".groups tbody tr").nth(1)).to_contain_text(
            it.by["site"]["Lyon"].figures[headline].interval
        )
        expect(section.locator(".comparison")).to_contain_text(str(it.comparison[headline]))
    counts = tab.locator("#result-2 .confusion td b").all_inner_texts()
    assert counts == [str(n) for row in content.results[1].scores.confusion for n in row]
    assert tab.locator(".chart h4").all_inner_texts() == [
        *["ROC curve", "Precision and recall", "Calibration"] * 2,
        *["Predicted against true", "Residuals", "Kaplan-Meier curves", "Spread of Dice"],
        *["loss", "AUC"],
    ]
    tab.get_by_role("link", name="Methods").click()
    expect(tab.locator("#methods h2")).to_be_in_viewport()
    expect(tab.locator("#methods")).to_contain_text(
        re.compile(r"flip, turn.*Harrell.*torch \d", re.S)
    )
    tab.set_viewport_size({"width": 390, "height": 800})
    assert not overflows(tab)
    tab.emulate_media(media="print")
    tab.set_viewport_size({"width": 680, "height": 800})  # A4, less its margins
    assert not overflows(tab)
    expect(tab.locator("nav")).to_be_hidden()


@pytest.mark.slow
def test_names_and_labels_stay_text(show):
    tasks = result("subtype", 12, NAMES, NAMES[:3]), result("tumour", 12, NAMES[:1], NAMES[2:])
    content = Report(
        NAMES[0],
        [Member(name, name, {name: name}) for name in NAMES],
        [
            replace(it, label=NAMES[1], split=NAMES[3], other=NAMES[0], caveat=NAMES[1])
            for it in tasks
        ],
        [Series(NAMES[2], name, [1], [1.0]) for name in NAMES],
        [Picture(name, report([]).errors[0].image, {name: name}) for name in NAMES],
        settings={name: name for name in NAMES},
        notes=NAMES,
    )
    tab = show(content)
    assert tab.title() == NAMES[0]
    for place in "#errors h4", "#errors dd", ".notes li", ".settings dd", "#learning .legend li":
        assert tab.locator(place).all_inner_texts() == NAMES
    assert tab.locator(".per-class tbody th").all_inner_texts() == NAMES[:3]
    assert not tab.locator("script, [onerror]").count()
    assert not overflows(tab)


def test_the_cohort_is_counted_by_split():
    members = [
        Member("test", "c", {"label": None, "age": float("nan")}),
        Member("train", "a", {"label": "x", "age": 50}),
        Member("train", "a", {"label": "x", "age": 60}),
        Member("train", "b", {"label": "y", "age": 90}),
    ]
    table = cohort_table(members)
    assert table.splits == ["train", "test", "all"]
    assert table.totals == {"Patients": ["2", "1", "3"], "Slides": ["3", "1", "4"]}
    assert dict(table.columns["label"]) == {
        "x": ["2 (67%)", "0 (0%)", "2 (50%)"],
        "y": ["1 (33%)", "0 (0%)", "1 (25%)"],
        "missing": ["0 (0%)", "1 (100%)", "1 (25%)"],
    }
    assert table.columns["age"][0][1] == ["60 (55 to 75)", "\N{EN DASH}", "60 (55 to 75)"]
    assert "patient-" not in render(replace(report([], 8), learning=[]))


def test_what_is_missing_or_not_defined_is_said(tmp_path):
    one_class = metrics.Classification(["a", "b"], [1, 1], [[0, 1], [0, 2]], ["no", "yes"])
    unlabelled = replace(one_class, truth=[-1, -1])
    results = [
        Result(
            "label",
            "test",
            "slides",
            metrics.score(it),
            {"site": metrics.score_by(it, ["", "a"])},
            metrics.compare(it, it),
        )
        for it in (one_class, unlabelled)
    ]
    masks = [Picture("caf\udce9.svs", tmp_path / "deleted.png")]
    write_report(tmp_path / "report.html", Report("Run", results=results, masks=masks))
    page = (tmp_path / "report.html").read_text("utf-8")
    for words in "not defined: only one class", "2 with no label", "could not be read", "caf?.svs":
        assert words in page
    assert not re.search(r"\b(None|nan)\b", page)


@pytest.mark.slow
def test_ten_thousand_slides_make_a_small_file():
    (p,) = cohorts.survival(np.random.default_rng(0), 10_000, [0.8])
    large = Result("survival", "test", "slides", metrics.score(p, {"risk": 0}))
    groups = {f"site {n}": large.scores for n in range(500)}
    content = report([replace(large, by={"site": groups})], slides=10_000)
    members = [replace(it, values={"block": str(n)}) for n, it in enumerate(content.cohort)]
    page = render(replace(content, cohort=members, errors=content.masks))
    assert len(page) < 1_500_000
    for words in "24 of 10,000", "the 40 largest of 500", "9,980 others":
        assert words in page
