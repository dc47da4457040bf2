"""No part of a slide or of its mask is lost, moved or darkened on its way in."""

import json

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image
from skimage import data
from slide_files import (
    PINK,
    PURPLE,
    glass,
    halvings,
    region,
    stained,
    texture,
    write_ome,
    write_scn,
    write_svs,
)

from snugfit import slides
from snugfit.errors import InputError
from snugfit.slides.formats.levels import unpadded

RGB = texture(600, 400)
HALF_A_MICRON = {"resolution": (2e4, 2e4), "resolutionunit": "centimeter"}


def padded(pixels, unit):
    return np.pad(pixels, [(0, -len(pixels) % unit), (0, -pixels.shape[1] % unit), (0, 0)], "edge")


def write_pages(path, levels, mpp=0.5, **options):
    with tifffile.TiffWriter(path) as file:
        for number, level in enumerate(levels):
            marks = {"subfiletype": int(number > 0), "metadata": None} | options
            file.write(level, tile=(64, 64), **HALF_A_MICRON, **marks)
    return path


@pytest.mark.parametrize(("write", "unit"), [(write_ome, 64), (write_pages, 64), (write_svs, 240)])
def test_padded_levels_are_not_squeezed(write, unit, tmp_path):
    pixels = glass(1700, 1100)
    pixels[900:1000, 1500:1600] = PURPLE
    base, *levels = halvings(pixels, 4)
    path = write(tmp_path / "a.tif", [base, *(padded(level, unit) for level in levels)])
    assert len(slides.open(path).header.levels) > 2
    for mpp in 1, 2, 4:
        spot = np.argwhere(region(slides.open(path, mpp))[..., 1] < 150).mean(0) + 0.5
        assert spot * mpp == pytest.approx([475, 775], abs=mpp)


@pytest.mark.parametrize("step", [2, 3, 4])
@pytest.mark.parametrize("unit", [1, 256, 512])
def test_a_level_gets_its_true_size_or_is_not_used(step, unit):
    rng = np.random.default_rng(0)
    for base in rng.integers(6, 400, (300, 2)) * 512:
        true = [-(-base // step**n) for n in range(1, 6)]
        stored = [(tuple((size + -size % unit).tolist()), (256, 256)) for size in true]
        found = list(unpadded(tuple(base.tolist()), stored))
        assert all(it in (None, tuple(size)) for it, size in zip(found, true, strict=True)), base
        assert found[0] or base.max() < 12 * 512


def test_a_wrong_scale_can_be_corrected(tmp_path):
    path = write_ome(tmp_path / "a.ome.tif", [RGB], mpp=1.0)
    with pytest.warns(UserWarning, match="states 1 microns.*--override-mpp"):
        assert slides.open(path, 1.0, slide_mpp=0.25).shape[3] == 600
    assert slides.open(path, 1.0, override_mpp=0.25).shape[3] == 150
    assert slides.open(write_ome(path, [RGB], mpp=25_400 / 72)).mpp is None


@pytest.mark.parametrize("size", [(600, 400), (500, 380), (300, 200), (100, 120)])
@pytest.mark.parametrize("is_ome", [True, False])
def test_each_scene_can_be_read_and_none_is_dropped(size, is_ome, tmp_path):
    scenes = texture(*size, seed=1), RGB
    with tifffile.TiffWriter(path := tmp_path / "a.tif", ome=is_ome) as file:
        for pixels in scenes:
            file.write(pixels, tile=(64, 64), **HALF_A_MICRON)
    with pytest.raises(InputError, match=r"2 scenes.*--scene"):
        slides.open(path)
    for number, pixels in enumerate(scenes, 1):
        np.testing.assert_array_equal(region(slides.open(path, scene=number)), pixels)


def test_labels_and_unmarked_levels_are_no_scenes(tmp_path):
    with tifffile.TiffWriter(path := tmp_path / "a.ome.tif") as file:
        for level in halvings(RGB, 3):
            file.write(level, tile=(64, 64), **HALF_A_MICRON)
        file.write(texture(700, 500), metadata={"Name": "macro image"})
        file.write(texture(90, 90))
    np.testing.assert_array_equal(region(slides.open(path)), RGB)
    path = write_pages(tmp_path / "b.tif", halvings(RGB, 3), subfiletype=0)
    assert len(slides.open(path).header.levels) == 3


@pytest.mark.parametrize(
    ("channels", "options"),
    [
        (4, {}),  # tifffile then calls the fourth alpha
        (4, {"photometric": "minisblack", "planarconfig": "contig"}),
        (2, {"photometric": "minisblack", "planarconfig": "contig"}),
        (4, {"photometric": "rgb", "extrasamples": ["unspecified"]}),
    ],
)
def test_a_marker_is_not_taken_for_opacity(channels, options, tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", values := np.dstack([RGB, RGB])[..., :channels], **options)
    with pytest.warns(UserWarning, match=f"{channels} channels"):
        found = slides.open(tmp_path / "a.tif").read((slice(None),) * 4)
    np.testing.assert_array_equal(found[0].permute(1, 2, 0), values / np.float32(255))


def section():
    pixels = glass(600, 400)
    pixels[100:300, 200:500] = stained(PINK, 300, 200)
    return pixels


@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
@pytest.mark.parametrize("write", [tifffile.imwrite, imagecodecs.imwrite])
def test_any_depth_in_16_bits_gives_the_same_colours(bits, write, tmp_path):
    path = tmp_path / ("a.tif" if write is tifffile.imwrite else "a.png")
    write(path, np.rint(section() / 255 * (2**bits - 1)).astype("u2"))
    np.testing.assert_array_equal(region(slides.open(path)), section())


@pytest.mark.parametrize("metadata", [{}, {"SignificantBits": 12}])
def test_a_white_margin_does_not_darken_12_bits(metadata, tmp_path):
    pixels = np.rint(section() / 255 * 4095).astype("u2")
    pixels[:9] = 65535
    tifffile.imwrite(path := tmp_path / "a.ome.tif", pixels, metadata=metadata)
    np.testing.assert_array_equal(region(slides.open(path))[9:], section()[9:])


def test_stated_bits_that_were_shifted_up_are_not_clipped(tmp_path):
    tifffile.imwrite(
        path := tmp_path / "a.ome.tif", RGB.astype("u2") * 257, metadata={"SignificantBits": 12}
    )
    np.testing.assert_array_equal(region(slides.open(path)), RGB)


def test_the_depth_of_a_dark_field_is_asked_for(tmp_path):
    pixels = np.full((400, 600), 80, "u2")
    pixels[100:200, 100:200] = 4095
    tifffile.imwrite(path := tmp_path / "a.tif", pixels)
    with pytest.raises(InputError, match="--bits"):
        slides.open(path)
    assert np.unique(region(slides.open(path, bits=12))).tolist() == [5, 255]
    with pytest.raises(InputError, match="more than 10 bits"):
        region(slides.open(path, bits=10))


def test_tiles_that_a_dark_field_leaves_out_are_dark(tmp_path):
    tiles = iter([np.full((64, 64), 9, "u1"), None])
    tifffile.imwrite(tmp_path / "a.tif", tiles, shape=(64, 128), dtype="u1", tile=(64, 64))
    assert region(slides.open(tmp_path / "a.tif")).max() == 9


def kept(pixels, tmp_path, mask="tissue"):
    """Returns the mask, at the size of the slide, which has one micron per pixel."""
    found = slides.open(write_ome(tmp_path / "a.ome.tif", [pixels], 1)).masked(mask).mask
    return np.asarray(found.image().resize(pixels.shape[1::-1])) > 0


def tissues():
    real = data.immunohistochemistry()
    grey = real.mean(2, keepdims=True)
    yield "DAB", real
    yield "faded", (242 - (242 - real.astype(int)) // 4).astype("u1")
    yield "pale and even", np.full_like(real, (226, 225, 233))
    yield "colourless", np.repeat(grey / 4 + 175, 3, 2).astype("u1")
    for name, colour in {"trichrome": (60, 110, 200), "green": (90, 170, 140)}.items():
        yield name, stained(colour, 512, 512)
        yield f"a core of {name}", (grey / 200 * colour).clip(0, 255).astype("u1")[:96]


@pytest.mark.parametrize("tissue", [pytest.param(it, id=name) for name, it in tissues()])
@pytest.mark.parametrize("is_white", [False, True])
def test_tissue_of_any_stain_is_kept_and_glass_and_ink_are_not(tissue, is_white, tmp_path):
    pixels = np.full((900, 900, 3), 255, "u1") if is_white else glass(900, 900)
    pixels[250:, 250:][: len(tissue), :512] = tissue
    pixels[40:100, 100:800] = pixels[200:800, 60:88] = 40, 130, 90
    mask = kept(pixels, tmp_path)
    is_visible = tissue.min(2) < 234  # the faded lumens are as bright as the glass
    assert mask[250:, 250:][: len(tissue), :512][is_visible].mean() > 0.97
    assert not mask[:200].any()
    assert not mask[:, :200].any()


@pytest.mark.parametrize(
    "cast", [(1, 0.97, 0.93), (1, 0.98, 0.87), (0.93, 0.97, 1), (0.95, 1, 0.96)]
)
def test_the_colour_of_the_lamp_is_no_tissue(cast, tmp_path):
    neutral, tinted = (kept((section() * it).astype("u1"), tmp_path) for it in (1, cast))
    assert neutral.mean() < 0.5
    assert (neutral != tinted).mean() < 0.005


@pytest.mark.parametrize("border", [0, 255])
def test_glass_within_an_unscanned_border_is_no_tissue(border, tmp_path):
    mask = kept(
        np.pad(section(), [(150, 150), (150, 150), (0, 0)], constant_values=border), tmp_path
    )
    assert mask[250:450, 350:650].all()
    assert mask.sum() < 1.7 * 200 * 300


MARKS = np.zeros((400, 600), "u1")
MARKS[100:300, 200:500] = 1
NOTHING = 0 * MARKS
MASKS = {
    "tiled.tif": lambda path: tifffile.imwrite(path, MARKS, tile=(64, 64), compression="zstd"),
    "pyramid.ome.tif": lambda path: write_ome(path, [MARKS, MARKS[::2, ::2]]),
    "labels.tif": lambda path: tifffile.imwrite(path, MARKS.astype("i4") * 256, bigtiff=True),
    "float.tif": lambda path: tifffile.imwrite(path, MARKS.astype("f4") / 2),
    "bilevel.tif": lambda path: tifffile.imwrite(path, MARKS > 0, photometric="minisblack"),
    "inverted.tif": lambda path: tifffile.imwrite(path, MARKS == 0, photometric="miniswhite"),
    "classes.tif": lambda path: tifffile.imwrite(path, np.stack([NOTHING, MARKS])),
    "red.png": Image.fromarray(np.dstack([MARKS, NOTHING, NOTHING])).save,
    "deep.png": lambda path: imagecodecs.imwrite(path, np.dstack([MARKS] * 3).astype("u2")),
    "layer.png": Image.fromarray(np.dstack([NOTHING, MARKS * 255])).save,
    "white layer.png": Image.fromarray(np.dstack([NOTHING + 255, MARKS * 255])).save,
    "grey.jpg": Image.fromarray(MARKS * 100).save,
    "old.bmp": Image.fromarray(MARKS).save,
}


@pytest.mark.parametrize("name", MASKS)
def test_a_mask_in_any_layout(name, tmp_path):
    MASKS[name](tmp_path / name)
    np.testing.assert_array_equal(kept(RGB, tmp_path, tmp_path / name), MARKS > 0)


def test_a_mask_too_large_for_pillow_keeps_a_thin_line(tmp_path):
    line = np.zeros((512, 512), "u1")
    line[7] = 1
    tiles = ({0: 0 * line, 500: line}.get(number) for number in range(60 * 40))
    shape = {"shape": (40 * 512, 60 * 512), "dtype": "u1", "tile": (512, 512)}
    tifffile.imwrite(tmp_path / "mask.tif", tiles, **shape)
    mask = slides.open(write_ome(tmp_path / "a.tif", [RGB])).masked(tmp_path / "mask.tif").mask
    want = np.array([20 * 512, 8 * 512 + 7, 21 * 512, 8 * 512 + 8]) * 4096 / (60 * 512)
    assert mask.image().getbbox() == pytest.approx(want, abs=1)


@pytest.fixture
def scn(tmp_path):
    """Its canvas is 1200 x 1000, and its tumour is at 200, 100 of the scanned area."""
    pixels = np.full((400, 600, 3), PINK, "u1")
    pixels[100:300, 200:500] = PURPLE
    return slides.open(write_scn(tmp_path / "a.scn", pixels, (1200, 1000), (500, 550)))


def assert_is_the_tumour(slide):
    assert slide.shape[2:] == pytest.approx((200, 300), abs=2)
    assert (region(slide)[..., 1] < 100).mean() > 0.97


@pytest.mark.parametrize("origin", [(0, 0), (500, 550)])
@pytest.mark.parametrize("properties", [{"objectType": "annotation"}, None])
def test_contours_count_from_the_bounds_or_from_level_0(origin, properties, scn, tmp_path):
    ring = np.add([[200, 100], [500, 100], [500, 300], [200, 300]], origin).tolist()
    feature = {"geometry": {"type": "Polygon", "coordinates": [ring]}, "properties": properties}
    (tmp_path / "a.geojson").write_text(json.dumps([feature]))
    assert_is_the_tumour(scn.masked(tmp_path / "a.geojson"))


@pytest.mark.parametrize("margins", [0, [(550, 50), (500, 100)]])
def test_a_picture_covers_the_bounds_or_level_0(margins, scn, tmp_path):
    Image.fromarray(np.pad(MARKS, margins)[::2, ::2]).save(tmp_path / "mask.png")
    assert_is_the_tumour(scn.masked(tmp_path / "mask.png"))


@pytest.mark.parametrize("margins", [0, [(50, 350), (50, 550)]])
def test_a_pictures_size_tells_bounds_from_a_slide_of_the_same_shape(margins, tmp_path):
    pixels = np.where(MARKS[..., None], PURPLE, PINK).astype("u1")
    slide = slides.open(write_scn(tmp_path / "a.scn", pixels, (1080, 720), (50, 50)))
    Image.fromarray(np.pad(MARKS, margins)[:720, :1080][::2, ::2]).save(tmp_path / "mask.png")
    assert_is_the_tumour(slide.masked(tmp_path / "mask.png"))


def test_a_feature_that_is_not_understood_is_not_passed_over(scn, tmp_path):
    ring = [[600, 600], [700, 600], [700, 700]]
    shapes = [{"type": kind, "coordinates": [ring]} for kind in ("Polygon", "Ellipse")]
    (tmp_path / "a.json").write_text(json.dumps(shapes))
    with pytest.raises(InputError, match="Ellipse"):
        scn.masked(tmp_path / "a.json")
