"""However a sheet names its patients, none is in two splits."""

import openpyxl
import pytest

from snugfit.errors import InputError
from snugfit.slides.study.sheets.sheet import read_sheet
from snugfit.slides.study.sheets.splits import crossings, divide

SLIDES = [(patient, part) for patient in range(10) for part in range(3)]
TRUTH = [{3 * patient + part for part in range(3)} for patient in range(10)]


def table(columns):
    """Each column is a function of the patient's number and the slide's."""
    columns = {
        "slide": lambda p, k: f"{3 * p + k}.tif",
        "label": lambda p, k: "ab"[p % 2],
    } | columns
    return [list(columns), *([cell(*slide) for cell in columns.values()] for slide in SLIDES)]


@pytest.fixture
def read(tmp_path):
    def read(columns, *options):
        lines = (",".join(map(str, row)) for row in table(columns))
        (tmp_path / "a.csv").write_text("\n".join(lines), "utf-8")
        return read_sheet(tmp_path / "a.csv", *options)

    return read


def patient(p, k):
    return f"P{p}"


def split(p, k):
    return "train" if p < 6 else "test"


def assert_grouped(sheet):
    assert not sheet.problems
    for seed in range(3):
        for _, valid in divide(sheet.rows, 5, seed):
            assert len(valid) == 6
            assert all(slides <= {*valid} or slides.isdisjoint(valid) for slides in TRUTH)


@pytest.mark.parametrize(
    "name",
    [
        *("patient", "Patient ID", "patient_id", "PatientID", "PATIENT-NO.", "Patient #", "pt_id"),
        *("case", "case_id", "Case No", "case_submitter_id", "bcr_patient_barcode", "ID patient"),
        *("subject", "USUBJID", "participant_id", "donor", "MRN", "pid", "Patiënt", "Fallnummer"),
    ],
)
def test_usual_names_are_taken_and_told(name, read):
    assert_grouped(sheet := read({name: patient}))
    assert f"10, from the column {name!r}" in sheet.notes[0]


@pytest.mark.parametrize(
    "cell",
    [
        lambda p, k: "" if k else f"P{p}",
        lambda p, k: "\N{DITTO MARK}" if k else f"P{p}",
        lambda p, k: "" if k and p % 2 else f"P{p}",
        lambda p, k: [f"P{p}", f"p-00{p}", f"P {p}"][k],
    ],
    ids=["merged", "ditto", "partly merged", "spellings"],
)
def test_cells_as_people_fill_them(cell, read):
    assert_grouped(read({"patient": cell}))


def test_merged_cells_of_a_workbook_far_to_the_right(tmp_path):
    book = openpyxl.Workbook()
    for row in table({f"gene {n}": lambda p, k: 1 for n in range(300)} | {"Case": patient}):
        book.active.append(row)
    for first in range(2, 32, 3):
        for column in 2, 303:
            book.active.merge_cells(None, first, column, first + 2, column)
    book.save(tmp_path / "a.xlsx")
    assert_grouped(read_sheet(tmp_path / "a.xlsx"))


def test_formulas_with_no_value_are_not_unknown_patients(tmp_path):
    book = openpyxl.Workbook()
    for row in table({"patient": lambda p, k: "=LEFT(A2,2)"}):
        book.active.append(row)
    book.save(tmp_path / "a.xlsx")
    assert "never computed" in read_sheet(tmp_path / "a.xlsx").problems[0]


def test_a_formula_that_failed_is_not_an_empty_cell(read):
    for name in "patient", "mpp":
        assert "#REF!" in read({name: lambda p, k: p or "#REF!"}).problems[0]


def test_the_fullest_and_coarsest_column_wins(read):
    assert_grouped(read({"case_id": lambda p, k: f"{p}/{k}", "subject": patient}))
    assert_grouped(read({"patient": lambda p, k: "", "case_id": patient}))
    assert_grouped(read({"patient": patient, "case": lambda p, k: k, "block": lambda p, k: k}))


def test_tcga_barcodes_name_their_patients(read):
    assert_grouped(read({"slide": lambda p, k: f"x/TCGA-A1-000{p}-01Z-00-DX{k}.svs"}))


@pytest.mark.parametrize("name", ["specimen", "accession_no", "patient hash", "id", "Pt", "kod"])
def test_a_likely_column_stops_it_until_the_user_decides(name, read):
    columns = {name: patient, "slide": lambda p, k: f"P{p}-{k}.tif"}
    (problem,) = read(columns).problems
    assert repr(name) in problem
    assert "--patient-column" in problem
    assert_grouped(read(columns, name.upper()))
    assert not read(columns, "none").problems
    assert not read(columns | {"split": split}).problems  # no value is in two splits


def test_other_columns_are_not_patients(read):
    columns = {
        "patient_age": lambda p, k: 50 + p,
        "case": lambda p, k: ["case", "control"][p % 2],
        "pT": lambda p, k: f"T{p % 4}",
        "scanner_id": lambda p, k: k,
        "sample_id": lambda p, k: f"{p}-{k}",
        "stain": lambda p, k: ["HE", "CD3", "CD8"][k],
    }
    rows, problems, notes = read(columns)
    assert not problems
    assert not any(row.patient for row in rows)
    assert "each slide counts as one" in notes[0]
    with pytest.raises(InputError, match="one of its columns, 'slide', 'label', 'patient_age'"):
        read(columns, "owner")


def test_a_patient_in_two_given_splits_is_found(read):
    crossing = {"split": lambda p, k: "test" if (p, k) == (0, 2) else split(p, k)}
    rows, *_ = read(crossing | {"Patient ID": patient})
    assert "'p0' is in two splits" in crossings(rows, divide(rows, 1, 0))[0]
    (problem,) = read(crossing | {"patient": lambda p, k: "" if k else p}).problems
    assert problem.startswith("row 4 has no 'patient'")


def test_a_test_set_is_kept_apart_under_any_name(read):
    assert [row.split for row in read({"Subset": split}).rows] == [split(*it) for it in SLIDES]


def test_scales_in_the_sheet(read):
    cells = ["0.25", '"0,5 µm"', ""]
    assert [row.mpp for row in read({"MPP": lambda p, k: cells[k]}).rows[:3]] == [0.25, 0.5, None]
    assert "'40x'" in read({"slide_mpp": lambda p, k: "40x"}).problems[0]


def test_an_id_is_noticed_beside_labels_that_differ_for_each_patient(read):
    assert (
        "'id' may name patients" in read({"id": patient, "label": lambda p, k: 1.5 * p}).problems[0]
    )
