"""Label sheets as people save them, the splits, and the scores."""

import csv
import io
import random
import unicodedata

import numpy as np
import openpyxl
import pytest
from scipy.special import softmax
from sklearn.metrics import roc_auc_score

from snugfit.errors import InputError
from snugfit.slides.study.results.scores import auc, interval
from snugfit.slides.study.sheets.rows import Row
from snugfit.slides.study.sheets.sheet import read_sheet
from snugfit.slides.study.sheets.splits import divide, split_problems
from snugfit.tables import csv_line

CLEAN = """slide,label,split,patient
a/één.svs,bénin,train,7
b.svs,malin,valid,8
c.svs,bénin,test,9
d.svs,bénin,train,NA
"""
WANT = [
    ("a/één.svs", "bénin", "train", "7", ""),
    ("b.svs", "malin", "valid", "8", ""),
    ("c.svs", "bénin", "test", "9", ""),
    ("d.svs", "bénin", "train", "", ""),
]
SAVED = {
    "clean": CLEAN,
    "BOM and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "semicolons": "sep=;\n" + CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": CLEAN.replace(",", " ,\N{NO-BREAK SPACE} "),
    "quotes": CLEAN.replace("b.svs,malin", '"b.svs", "malin"'),
    "capitals": CLEAN.replace("slide,label", "Slide,LABEL").replace("bénin,test", "Bénin,Test"),
    "wide letters": CLEAN.replace("bénin,test", "\uff42énin,\uff54est"),
    "title and empty rows": "Study 12, export\n\n" + CLEAN.replace("\n", "\n,,,\n\n"),
    "other columns": CLEAN.replace("\n", ",note\n"),
    "loose accents": CLEAN.replace("bénin", unicodedata.normalize("NFD", "bénin")),
    "backslashes": CLEAN.replace("/", "\\"),
    "other words": CLEAN.replace("valid", "Validation").replace("train,NA", "training,N/A"),
    "numbers": CLEAN.replace(",7", ",007").replace(",8", ",8.0"),
    "two sheets pasted": CLEAN.replace("c.svs", "slide,label,split,patient\nc.svs"),
}


def read(path):
    rows, problems, _ = read_sheet(path)
    return [row[1:6] for row in rows], problems


@pytest.mark.parametrize("way", SAVED)
def test_text_as_it_is_saved(way, tmp_path):
    (tmp_path / "a.csv").write_bytes(SAVED[way].encode())
    assert read(tmp_path / "a.csv") == (WANT, [])


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be"])
def test_unicode_text_as_excel_saves_it(encoding, tmp_path):
    (tmp_path / "a.txt").write_bytes(SAVED["tabs"].encode(encoding))
    assert read(tmp_path / "a.txt") == (WANT, [])


def test_a_workbook(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes on the cohort"])
    sheet = book.create_sheet("labels")
    for row in ["Cohort"], [], *csv.reader(io.StringIO(CLEAN)):
        sheet.append([None, *(float(cell) if cell.isdigit() else cell or None for cell in row)])
    book.save(tmp_path / "a.xlsx")
    assert read(tmp_path / "a.xlsx") == (WANT, [])
    book.copy_worksheet(sheet)
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(InputError, match="both have labels"):
        read(tmp_path / "a.xlsx")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (CLEAN.encode("cp1252"), "line 2 is not UTF-8"),
        (CLEAN.encode() + bytes(8), "not UTF-8"),
        (b"", "empty"),
        (b"file,diagnosis\na.svs,x\n", "begins with 'file, diagnosis'"),
        (b"slide,label\n", "no rows"),
        (b"slide,label,Label\na,b,c\n", "two columns"),
        (b"slide,label\n" + b"a,b\n" * 100_001, "100,000 rows"),
    ],
    ids=range(7),
)
def test_what_cannot_be_read_names_its_cause(content, cause, tmp_path):
    (tmp_path / "a.csv").write_bytes(content)
    with pytest.raises(InputError, match=cause):
        read(tmp_path / "a.csv")


def test_all_bad_rows_are_listed(tmp_path):
    rows = "a,,train", "b,N/A,train", ",x,train", "c,x,holdout", "d,x,", "e,grade 1, or 2,train"
    (tmp_path / "a.csv").write_text("\n".join(["slide,label,split", *rows]))
    assert sorted(problem[:5] for problem in read(tmp_path / "a.csv")[1]) == [
        f"row {number}" for number in range(2, 8)
    ]


def test_a_formula_stays_text():
    line = csv_line(["=1+1", "@x", "+ve", " =1", "-1", "a=b", -0.5])
    assert next(csv.reader([line])) == ["'=1+1", "'@x", "'+ve", "' =1", "-1", "a=b", "-0.5"]


def cohort(seed):
    rng, rows = random.Random(seed), []
    for patient in range(rng.randint(15, 40)):
        for _ in range(rng.randint(1, 4)):
            rows.append(Row(0, f"{len(rows)}", "abc"[patient % 3], "", f"p{patient}", ""))
    return rows


@pytest.mark.parametrize("folds", [1, 2, 5])
@pytest.mark.parametrize("seed", range(5))
def test_no_patient_is_on_both_sides_and_each_side_has_every_class(seed, folds):
    splits = divide(rows := cohort(seed), folds, seed)
    assert not split_problems(rows, splits)
    for split in splits:
        assert sorted(split.train + split.valid) == list(range(len(rows)))
        assert not {rows[at].patient for at in split.train} & {rows[at].patient for at in split[1]}
        assert all({rows[at].label for at in side} == {*"abc"} for side in split)
    if folds > 1:
        assert sorted(at for split in splits for at in split.valid) == list(range(len(rows)))


@pytest.mark.parametrize("classes", [2, 4])
def test_the_auc_is_scikit_learns(classes):
    rng = np.random.default_rng(0)
    labels = rng.integers(classes, size=200)
    logits = rng.normal(size=(200, classes)) + np.eye(classes)[labels]
    logits[100:] = logits[:100]  # ties
    scores = softmax(logits, 1)
    want = roc_auc_score(labels, scores[:, 1] if classes == 2 else scores, multi_class="ovr")
    assert auc(logits, labels) == pytest.approx(want)


def test_the_interval_is_hanleys_and_copies_of_a_patient_do_not_narrow_it():
    labels = np.arange(100) % 2
    logits = np.stack([np.zeros(100), np.random.default_rng(0).normal(labels)], 1)
    area, names = auc(logits, labels), [str(n) for n in range(100)]
    extra = area / (2 - area) + 2 * area**2 / (1 + area) - 2 * area**2
    error = np.sqrt((area * (1 - area) + 49 * extra) / 2500)
    once = interval(logits, labels, names)
    assert once == pytest.approx([area - 1.96 * error, area + 1.96 * error], abs=0.02)
    assert interval(np.tile(logits, (3, 1)), np.tile(labels, 3), names * 3) == pytest.approx(once)
