import pytest

from snugfit.units import format_bytes, parse_bytes


@pytest.mark.parametrize(
    ("text", "nbytes"),
    [
        ("8GiB", 8 * 2**30),
        ("500 MB", 500_000_000),
        (" 1.5\N{NO-BREAK SPACE}gib\n", 3 * 2**29),
        ("512Mi", 2**29),
        ("1_000", 1000),
        ("2e9", 2_000_000_000),
        (".5 kB", 500),
    ],
)
def test_sizes_as_people_type_them(text, nbytes):
    assert parse_bytes(text) == nbytes


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("8G", "GiB or GB"),
        ("1,5 GB", "comma"),
        ("1.5", "add a unit"),
        ("8 gigs", "not one of"),
        ("-1GB", "positive number"),
        ("", "positive number"),
        ("1e999", "positive number"),
    ],
)
def test_an_unclear_size_is_refused_with_its_cause(text, cause):
    with pytest.raises(ValueError, match=cause):
        parse_bytes(text)


@pytest.mark.parametrize("nbytes", [1, 1023, 1025, 10**6 + 1, 2**30, 3 * 10**12 + 7])
def test_a_printed_size_is_never_too_small(nbytes):
    assert nbytes <= parse_bytes(format_bytes(nbytes)) <= nbytes * 1.01
