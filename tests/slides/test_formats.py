"""Each format gives the pixels and the scale that were put into it."""

import json
import pickle
import struct
import zlib

import numpy as np
import openslide
import pytest
import tifffile
from kernel_counters import in_a_new_process, linux_only, open_files
from PIL import ExifTags, Image
from slide_files import assert_seamless, halvings, region, texture, write_ome, write_svs

from snugfit import slides
from snugfit.cli import main
from snugfit.errors import InputError
from snugfit.slides.formats import read_header, verify

RGB = texture(531, 397)
GREY = np.repeat(RGB[..., :1], 3, 2)
PLANES = RGB.transpose(2, 0, 1)
TIFFS = {
    "one strip": (RGB, {}, RGB),
    "strips": (RGB, {"compression": "lzw", "rowsperstrip": 7, "predictor": True}, RGB),
    "tiles": (RGB, {"tile": (48, 80), "compression": "zlib", "bigtiff": True}, RGB),
    "raw tiles": (RGB, {"tile": (32, 32)}, RGB),
    "planes": (PLANES, {"planarconfig": "separate", "photometric": "rgb"}, RGB),
    "tiled planes": (PLANES, {"planarconfig": 2, "photometric": "rgb", "tile": (64, 64)}, RGB),
    "a page for each channel": (
        PLANES,
        {"ome": True, "photometric": "minisblack", "metadata": {"axes": "CYX"}, "tile": (64, 64)},
        RGB,
    ),
    "16 bits, big-endian": (RGB.astype("u2") * 257, {"byteorder": ">"}, RGB),
    "12 of 16 bits": (
        np.rint(RGB / 255 * 4095).astype("u2"),
        {"ome": True, "metadata": {"SignificantBits": 12}},
        RGB,
    ),
    "grey": (RGB[..., 0], {}, GREY),
    "inverted grey": (255 - RGB[..., 0], {"photometric": "miniswhite"}, GREY),
    "palette": (
        RGB[..., 0],
        {"colormap": np.arange(256, dtype="u2") * np.array([[257], [0], [257]], "u2")},
        GREY * [1, 0, 1],
    ),
}


@pytest.mark.parametrize("kind", TIFFS)
def test_tiffs(kind, tmp_path):
    stored, options, want = TIFFS[kind]
    tifffile.imwrite(tmp_path / "a.tif", stored, **options)
    slide = slides.open(tmp_path / "a.tif")
    assert (slide.shape, slide.mpp) == ((1, 3, 397, 531), None)
    np.testing.assert_array_equal(assert_seamless(slide), want)


def test_a_scanners_file_equals_openslides_own_regions(tmp_path):
    slide = slides.open(path := write_svs(tmp_path / "a.svs", halvings(RGB, 2), 0.499))
    assert (slide.header.format, slide.mpp) == ("aperio", 0.499)
    want = openslide.OpenSlide(path).read_region((0, 0), 0, (531, 397)).convert("RGB")
    np.testing.assert_array_equal(assert_seamless(slide), want)


@pytest.mark.parametrize("mode", ["RGB", "L", "P", "1"])
@pytest.mark.parametrize("suffix", ["png", "jpg"])
def test_pictures(mode, suffix, tmp_path):
    mode = "CMYK" if suffix == "jpg" and mode == "P" else mode
    Image.fromarray(RGB).convert(mode).save(path := tmp_path / f"a.{suffix}")
    with Image.open(path) as image:
        np.testing.assert_array_equal(region(slides.open(path)), image.convert("RGB"))


def test_a_png_of_16_bits_is_not_clipped(tmp_path):
    Image.fromarray(RGB[..., 0].astype("u2") * 257).save(tmp_path / "a.png")
    np.testing.assert_array_equal(region(slides.open(tmp_path / "a.png")), GREY)


def test_a_photograph_is_upright(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(RGB).save(tmp_path / "plain.jpg")
    Image.fromarray(RGB).save(tmp_path / "turned.jpg", exif=exif)
    plain, turned = (region(slides.open(tmp_path / f"{name}.jpg")) for name in ("plain", "turned"))
    np.testing.assert_array_equal(turned, np.rot90(plain, -1))


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_what_is_transparent_is_background(name, tmp_path):
    alpha = np.full((397, 531, 1), 255, "u1")
    alpha[:100], alpha[100:200] = 0, 51
    Image.fromarray(np.dstack([RGB, alpha])).save(tmp_path / name)
    found = region(slides.open(tmp_path / name))
    assert (found[:100] == 255).all()
    assert abs(found[100:200] - (0.2 * RGB[100:200] + 0.8 * 255)).max() < 0.6
    np.testing.assert_array_equal(found[200:], RGB[200:])


@pytest.mark.parametrize(
    ("options", "mpp"),
    [
        ({"resolution": (300, 300), "resolutionunit": "inch"}, None),
        ({"resolution": (28.35, 28.35), "resolutionunit": "centimeter"}, None),
        ({"resolution": (40_000, 40_000), "resolutionunit": "centimeter"}, 0.25),
        ({"resolution": (2, 2), "imagej": True, "metadata": {"unit": "micron"}}, 0.5),
        ({"ome": True, "metadata": {"PhysicalSizeX": 250, "PhysicalSizeXUnit": "nm"}}, 0.25),
    ],
)
def test_info_tells_a_scale_from_a_print_size(options, mpp, tmp_path, capsys):
    tifffile.imwrite(tmp_path / "a.tif", RGB, **options)
    assert main(["slides", "info", str(tmp_path / "a.tif"), "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["width"], found["height"], found["mpp"]) == (531, 397, mpp)


def test_info_does_not_import_torch(tmp_path):
    Image.fromarray(RGB).save(tmp_path / "a.png", dpi=(300, 300))
    done = in_a_new_process(f"""
        import sys
        from snugfit.cli import main
        main(["slides", "info", {str(tmp_path / "a.png")!r}])
        assert "torch" not in sys.modules
    """)
    assert "531 x 397" in done.stdout
    assert "not stated" in done.stdout


WRITERS = {
    "a.svs": lambda path: write_svs(path, halvings(RGB, 2)),
    "a.ome.tif": lambda path: write_ome(path, halvings(RGB, 2)),
    "a.tif": lambda path: tifffile.imwrite(path, RGB),
    "a.png": Image.fromarray(RGB).save,
    "a.jpg": Image.fromarray(RGB).save,
}


@pytest.mark.parametrize("share", [0, 0.0001, 0.5, 0.9])
@pytest.mark.parametrize("name", WRITERS)
def test_a_truncated_file_is_named(name, share, tmp_path):
    WRITERS[name](path := tmp_path / name)
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * share)])
    with pytest.raises(InputError, match=rf"{name}: it is (empty|.*truncated|not a slide)"):
        verify(read_header(path))


@pytest.mark.parametrize(("side", "limit"), [(2**31 - 1, "500,000"), (100_000, "268,435,456")])
def test_a_png_that_claims_an_absurd_size(side, limit, tmp_path):
    Image.fromarray(RGB).save(path := tmp_path / "a.png")
    data = bytearray(path.read_bytes())
    data[16:24] = struct.pack(">II", side, side)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    path.write_bytes(data)
    with pytest.raises(InputError, match=limit):
        slides.open(path)


@pytest.mark.parametrize(("side", "cause"), [(2**31 - 1, "500,000"), (400_000, "truncated")])
@pytest.mark.parametrize("name", ["a.svs", "a.tif"])
def test_a_tiff_that_claims_an_absurd_size(name, side, cause, tmp_path):
    WRITERS[name](path := tmp_path / name)
    with tifffile.TiffFile(path, mode="r+") as file:
        for tag in "ImageWidth", "ImageLength":
            file.pages.first.tags[tag].overwrite(side, dtype="I")
    with pytest.raises(InputError, match=cause):
        verify(read_header(path))


@pytest.mark.parametrize(
    ("stored", "options", "cause"),
    [
        (np.zeros((5, 40, 40), "u1"), {"imagej": True, "metadata": {"axes": "ZYX"}}, "5 planes"),
        (np.zeros((40, 40, 3), "f4"), {"photometric": "rgb"}, "float32"),
        (np.zeros((40, 40), "c8"), {}, "complex64"),
        (np.zeros((5, 40, 40), "u1"), {}, "5 planes.*--channels"),
        (np.zeros((40, 40, 4), "u1"), {"photometric": "separated"}, "SEPARATED"),
    ],
)
def test_what_is_not_one_picture_is_refused(stored, options, cause, tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", stored, **options)
    with pytest.raises(InputError, match=cause):
        slides.open(tmp_path / "a.tif")


def test_a_slide_that_has_been_read_can_go_to_a_worker(tmp_path):
    slide = slides.open(write_svs(tmp_path / "a.svs", [RGB])).augmented(3)
    want = region(slide)
    np.testing.assert_array_equal(region(pickle.loads(pickle.dumps(slide))), want)


@linux_only
def test_a_dropped_slide_closes_its_file(tmp_path):
    slide = slides.open(write_ome(tmp_path / "a.ome.tif", [RGB]))
    region(slide)
    assert open_files(tmp_path)
    del slide
    assert not open_files(tmp_path)
