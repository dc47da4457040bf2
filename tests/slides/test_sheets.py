"""Label sheets as people save them, and their splits."""

import csv
import io
import random
import unicodedata

import numpy as np
import openpyxl
import pytest

from snugfit.errors import InputError
from snugfit.slides.study.sheets.numbers import read_numbers
from snugfit.slides.study.sheets.rows import Row
from snugfit.slides.study.sheets.sheet import read_sheet
from snugfit.slides.study.sheets.splits import crossings, divide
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
    return [(row.slide, *row.labels, *row[3:6]) for row in rows], problems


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
            rows.append(Row(0, f"{len(rows)}", ("abc"[patient % 3],), "", f"p{patient}", ""))
    return rows


@pytest.mark.parametrize("folds", [1, 2, 5])
@pytest.mark.parametrize("seed", range(5))
def test_no_patient_is_on_both_sides_and_each_side_has_every_class(seed, folds):
    splits = divide(rows := cohort(seed), folds, seed)
    assert not crossings(rows, splits)
    for split in splits:
        assert sorted(split.train + split.valid) == list(range(len(rows)))
        assert not {rows[at].patient for at in split.train} & {rows[at].patient for at in split[1]}
        assert all({rows[at].labels[0] for at in side} == {*"abc"} for side in split)
    if folds > 1:
        assert sorted(at for split in splits for at in split.valid) == list(range(len(rows)))


@pytest.mark.parametrize("folds", [1, 3])
@pytest.mark.parametrize("seed", range(5))
def test_no_site_is_on_both_sides(seed, folds):
    rows, rng = cohort(seed), random.Random(seed)
    homes = {row.patient: f"site {int(row.patient[1:]) // 3 % 5}" for row in rows}
    sites = [homes[row.patient] for row in rows]
    rows[0] = rows[0]._replace(patient=rng.choice(rows).patient)  # who may be at two sites
    for train, valid in divide(rows, folds, seed, sites=sites):
        assert {rows[at].labels for at in valid} == {rows[at].labels for at in train}
        assert {sites[at] for at in train}.isdisjoint(sites[at] for at in valid)
        assert {rows[at].patient for at in train}.isdisjoint(rows[at].patient for at in valid)


def test_a_site_in_two_given_splits_is_found():
    rows = [Row(0, name, ("a",), name, "", "") for name in ("train", "test")]
    assert crossings(rows, divide(rows, 1, 0), ["x", "x"]) == [
        "the site 'x' is in two splits: test and train"
    ]


def test_folds_share_out_each_of_several_labels():
    rng = np.random.default_rng(0)
    labels = rng.random((200, 3)) < [0.5, 0.2, 0.05]
    rows = [Row(0, str(at), tuple(map(str, own)), "", "", "") for at, own in enumerate(labels)]
    counts = np.array([labels[valid].sum(0) for _, valid in divide(rows, 5, 0)])
    assert (np.ptp(counts, axis=0) <= [6, 3, 1]).all()


@pytest.mark.parametrize(
    ("cells", "want"),
    [
        ("1.5|-2|3e2|.5|NA|40 %", [1.5, -2, 300, 0.5, np.nan, 40]),
        ("1,5|1,234|\N{MINUS SIGN}7|", [1.5, 1.234, -7, np.nan]),
        ("1,234.5|1,000|12", [1234.5, 1000, 12]),
        ("1.234,5|1.000|1 200", [1234.5, 1000, 1200]),
        ("1.234|2.500|3", [1.234, 2.5, 3]),
        ("1,000|12", "thousands or for decimals"),
        ("1.234|356", "thousands or for decimals"),
        ("12 months", "not a number"),
        (">60", "not a number"),
        ("1e999", "not a number"),
        ("#REF!", "not a number"),
    ],
)
def test_numbers_as_people_write_them(cells, want):
    rows = [Row(2, "", (), "", "", "", others={"x": cell}) for cell in cells.split("|")]
    found = read_numbers(rows, "x", problems := [])
    if isinstance(want, str):
        assert [want in problem for problem in problems] == [True]
    else:
        np.testing.assert_equal((found, problems), (want, []))


def test_columns_are_found_as_clam_and_people_name_them(tmp_path):
    (tmp_path / "a.csv").write_text("case_id,slide_id,OS Time,ER\np1,s1,12,\np2,s2,,pos\n")
    rows, problems, _ = read_sheet(tmp_path / "a.csv", labels=("os_time", "er"))
    assert [(row.slide, row.patient, *row.labels) for row in rows] == [
        ("s1", "p1", "12", ""),
        ("s2", "p2", "", "pos"),
    ]
    assert not problems
    with pytest.raises(
        InputError, match=r"no column 'label'\. Its columns are 'case_id', 'slide_id'"
    ):
        read_sheet(tmp_path / "a.csv")
