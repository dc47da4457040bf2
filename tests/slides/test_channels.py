"""Fluorescence keeps all of its channels at their own depth, in OME-TIFF and in OME-Zarr."""

import pickle
import shutil

import numpy as np
import pytest
import tifffile
import torch.nn.functional as F
import zarr
from kernel_counters import in_a_new_process, linux_only
from PIL import Image
from slide_files import assert_seamless, texture, write_channels, write_zarr
from torch import from_numpy

from snugfit import slides
from snugfit.errors import InputError
from snugfit.slides.channels import commonest, matched
from snugfit.slides.formats import read_header, verify
from snugfit.slides.formats.stored import content_digest
from snugfit.slides.intensities import channel_statistics
from snugfit.slides.masks import preview
from snugfit.slides.scaling import overview

NAMES = ["DAPI", "CD3", "CD8", "488", "PanCK"]
PLANES = np.random.default_rng(0).integers(0, 2**16, (5, 150, 300), "u2")
RGB = texture(300, 150)
WRITERS = {
    "a.ome.tif": write_channels,
    "0.5.zarr": write_zarr,
    "0.4.zarr": lambda *given: write_zarr(*given, version="0.4", axes="tczyx"),
}


def values(slide, rows=slice(None), columns=slice(None)):
    return slide.read((slice(None), slice(None), rows, columns))[0].numpy()


@pytest.mark.parametrize("count", [2, 3, 4, 5])
@pytest.mark.parametrize("name", WRITERS)
def test_every_channel_keeps_every_bit(name, count, tmp_path):
    slide = slides.open(WRITERS[name](tmp_path / name, PLANES[:count], NAMES[:count]))
    assert (slide.shape, slide.mpp, slide.channels) == (
        (1, count, 150, 300),
        0.5,
        (*NAMES[:count],),
    )
    want = PLANES[:count] / np.float32(65535)
    np.testing.assert_array_equal(
        values(slide, slice(60, 70), slice(250, 270)), want[:, 60:70, 250:270]
    )
    np.testing.assert_array_equal(values(pickle.loads(pickle.dumps(slide))), want)
    np.testing.assert_array_equal(values(slide.at(1.0)), want[:, ::2, ::2])


@pytest.mark.parametrize("options", [{"axes": "yxc"}, {"axes": "cxy"}, {"shards": (5, 128, 128)}])
def test_a_zarr_in_any_layout(options, tmp_path):
    slide = slides.open(write_zarr(tmp_path / "a", PLANES, **options), channels=[5, 2])
    np.testing.assert_array_equal(values(slide), PLANES[[4, 1]] / np.float32(65535))


@pytest.mark.parametrize("names", [None, ["Red", "Green", "Blue"], ["Channel 0", "c1", "2"]])
@pytest.mark.parametrize("name", WRITERS)
def test_colours_in_planes_are_no_fluorescence(name, names, tmp_path):
    slide = slides.open(WRITERS[name](tmp_path / name, RGB.transpose(2, 0, 1), names))
    assert slide.channels == ()
    np.testing.assert_array_equal(assert_seamless(slide), RGB)


@pytest.mark.parametrize("name", WRITERS)
def test_one_channel_is_grey_unless_it_is_chosen(name, tmp_path):
    path, want = (
        WRITERS[name](tmp_path / name, PLANES[:1], ["DAPI"]),
        PLANES[:1] / np.float32(65535),
    )
    np.testing.assert_array_equal(values(slides.open(path)), want.repeat(3, 0))
    np.testing.assert_array_equal(values(slides.open(path, channels="all")), want)


@pytest.mark.parametrize(
    ("planes", "metadata", "options", "unit"),
    [
        (PLANES >> 4, {"SignificantBits": 12}, {}, 4095),
        (PLANES >> 4, {}, {"bits": 12}, 4095),
        (PLANES >> 4, {}, {}, 65535),
        (PLANES, {"SignificantBits": 12}, {}, 65535),
        (PLANES.astype("u1"), {}, {}, 255),
        (PLANES.astype("f4") - 9.5, {}, {}, 1),
        (PLANES.astype("i2"), {}, {}, 1),
    ],
)
def test_depths(planes, metadata, options, unit, tmp_path):
    slide = slides.open(write_channels(tmp_path / "a.ome.tif", planes, **metadata), **options)
    np.testing.assert_array_equal(values(slide), planes / np.float32(unit))


@pytest.mark.parametrize("choice", ["panck, 488,1", ["PanCK", "488", "DAPI"], (5, 4, 1)])
@pytest.mark.parametrize("name", WRITERS)
def test_channels_are_chosen_by_name_or_number(name, choice, tmp_path):
    slide = slides.open(WRITERS[name](tmp_path / name, PLANES, NAMES), channels=choice)
    assert slide.channels == ("PanCK", "488", "DAPI")
    np.testing.assert_array_equal(values(slide), PLANES[[4, 3, 0]] / np.float32(65535))


def test_pages_that_are_not_called_channels_can_be_chosen(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", PLANES)
    found = values(slides.open(tmp_path / "a.tif", channels="all"))
    np.testing.assert_array_equal(found, PLANES / np.float32(65535))


def test_a_list_that_does_not_match_its_slide_is_refused_whole(tmp_path):
    path = write_channels(tmp_path / "a.ome.tif", PLANES, ["DAPI", "CD3", "DAPI", "CD8", "CD4"])
    faults = "no channel 'CD20' and 2 channels named 'dapi' and no channel '6' and no channel '0'"
    with pytest.raises(InputError, match=rf"a\.ome\.tif: it has {faults}.*2: 'CD3'"):
        slides.open(path, channels="CD3,CD20,dapi,6,0")
    with pytest.raises(InputError, match="lists 4 channels, but its pixels have 5"):
        slides.open(write_zarr(tmp_path / "a.zarr", PLANES, NAMES[:4]))
    Image.fromarray(RGB).save(tmp_path / "a.png")
    with pytest.raises(InputError, match="colour picture"):
        slides.open(tmp_path / "a.png", channels="DAPI")


def test_a_cohorts_channels_are_put_in_one_order(tmp_path):
    usual, turned, other = (
        read_header(write_channels(tmp_path / f"{n}.ome.tif", PLANES, names))
        for n, names in enumerate([NAMES, NAMES[::-1], [*NAMES[:4], "CD4"]])
    )
    assert commonest([other, usual, turned, usual]) == (*NAMES,)
    assert matched(turned, NAMES).channels == (4, 3, 2, 1, 0)
    assert matched(other, NAMES, by_name=False) == other
    with pytest.raises(InputError, match=r"'CD4'.*'PanCK'.*--channels"):
        matched(other, NAMES)


@pytest.mark.parametrize("version", ["0.4", "0.5"])
@pytest.mark.parametrize("layout", ["series", "plate"])
def test_the_scenes_of_a_zarr(layout, version, tmp_path):
    def group(path, metadata):
        attributes = {"ome": metadata} if version == "0.5" else metadata
        zarr.create_group(path, zarr_format=2 + (version == "0.5"), attributes=attributes)

    root = images = tmp_path / "a.zarr"
    if layout == "plate":
        group(root, {"plate": {"wells": [{"path": "A/1"}]}})
        group(root / "A", {})
        group(images := root / "A/1", {"well": {"images": [{"path": "0"}, {"path": "2"}]}})
    else:
        group(root, {"bioformats2raw.layout": 3})
    for number, name in enumerate(["scan", "macro image", "scan"]):
        write_zarr(images / str(number), PLANES[:, number:], version=version, name=name)
    with pytest.raises(InputError, match=r"2 scenes \(1: 300 x 150, 2: 300 x 148\)"):
        slides.open(root)
    np.testing.assert_array_equal(
        values(slides.open(root, scene=2)), PLANES[:, 2:] / np.float32(65535)
    )


def test_a_zarr_that_is_not_whole_is_named(tmp_path):
    path = write_zarr(tmp_path / "a.zarr", PLANES)
    assert content_digest(shutil.copytree(path, tmp_path / "b")) == content_digest(path)
    (path / "s0/c/0/2/4").write_bytes(b"cut")
    assert content_digest(tmp_path / "b") != content_digest(path)
    with pytest.raises(InputError, match=r"a\.zarr: it is damaged"):
        verify(read_header(path))
    with pytest.raises(InputError, match="plain zarr array"):
        slides.open(path / "s0")
    shutil.rmtree(path / "s1")
    with pytest.raises(InputError, match="level 's1' is missing"):
        slides.open(path)


def test_resampling_equals_torchs_of_the_whole(tmp_path):
    planes = np.concatenate([texture(600, 300, seed) for seed in (1, 2)], 2).transpose(2, 0, 1)
    planes = planes.astype("u2") * 3 + 100  # all of it is within four levels of 8 bits
    found = values(slides.open(write_channels(tmp_path / "a.ome.tif", planes), 0.75)) * 65535
    whole = from_numpy(planes.astype("f4"))[None]
    want = F.interpolate(whole, (200, 400), mode="bicubic", antialias=True)[0].numpy()
    assert abs(found - want).max() < 0.51


def test_a_draw_moves_all_channels_alike_and_gives_each_a_gain(tmp_path):
    slide = slides.open(write_channels(tmp_path / "a.ome.tif", planes := PLANES // 2 + 1))
    eight = [np.rot90(it, n, (1, 2)) for it in (planes, planes[:, ::-1]) for n in range(4)]
    found = np.rint(values(slide.augmented(1, ["flip", "turn"])) * 65535)
    assert sum(np.array_equal(found, it) for it in eight) == 1
    gains = values(slide.augmented(1, ["stain", "colour"])) * 65535 / planes
    assert np.ptp(gains, (1, 2)).max() < 1e-5 < np.ptp(gains) < 0.25
    turned, box = slide.augmented(1, "rotate"), (slice(100, 140), slice(130, 290))
    np.testing.assert_array_equal(values(turned.closed(), *box), values(turned)[:, *box])


def section(dtype, has_tissue=True):
    """Only the last of seven markers is in the second core, and faintly. One marker is blank."""
    planes = np.random.default_rng(0).normal(100, 8, (7, 700, 900))
    planes[3] = 0
    planes[0, 100:300, 100:300] += 9000 * has_tissue
    planes[6, 500:600, 600:800] += 40 * has_tissue
    return planes.astype(dtype)


@pytest.mark.parametrize("dtype", ["u2", "f4"])
def test_tissue_is_where_any_marker_glows(dtype, tmp_path):
    slide = slides.open(write_channels(tmp_path / "a.ome.tif", section(dtype), mpp=1)).masked()
    mask = np.asarray(slide.mask.image().resize((900, 700))) > 0
    assert mask[100:300, 100:300].all()
    assert mask[500:600, 600:800].all()
    assert mask.sum() < 2 * (200 * 200 + 100 * 200)
    assert not values(slide)[:, -100:, :300].any()
    thumbnail = overview(slide.header, 90)
    assert thumbnail[52:58, 62:78].max(2).min() > 200
    assert preview(slide.header, slide.mask).size == (900, 700)
    with pytest.raises(InputError, match="no tissue"):
        slides.open(write_channels(tmp_path / "b.ome.tif", section(dtype, False), mpp=1)).masked()


@linux_only
@pytest.mark.slow
def test_forty_channels_in_large_tiles_take_no_more_than_they_declare(tmp_path):
    tiles = (np.full((1024, 1024), number, "u2") for number in range(40 * 8))
    options = {"tile": (1024, 1024), "compression": "zstd", "metadata": {"axes": "CYX"}}
    tifffile.imwrite(tmp_path / "a.ome.tif", tiles, shape=(40, 1024, 8192), dtype="u2", **options)
    in_a_new_process(f"""
        import re, pathlib, snugfit.slides.cells
        snugfit.slides.cells.THREADS = 8
        def peak():
            status = pathlib.Path("/proc/self/status").read_text()
            return 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", status)[1])
        slide = snugfit.slides.open({str(tmp_path / "a.ome.tif")!r})
        before = peak()
        slide.read((slice(1), slice(40), slice(4), slice(8192)))
        assert peak() - before < slide.resident_bytes < 2**29, peak() - before
    """)


def test_a_mask_may_be_a_zarr(tmp_path):
    marks = np.zeros((1, 150, 300), "u4")
    marks[:, 20:100, 40:200] = 7
    slide = slides.open(write_channels(tmp_path / "a.ome.tif", PLANES))
    found = values(slide.masked(write_zarr(tmp_path / "mask.zarr", marks, axes="yx")))
    np.testing.assert_array_equal(found, PLANES[:, 20:100, 40:200] / np.float32(65535))


def test_the_statistics_of_channels(tmp_path):
    planes = PLANES // np.arange(1, 6, dtype="u2")[:, None, None]
    mean, deviation = channel_statistics([slides.open(write_channels(tmp_path / "a.tif", planes))])
    assert mean == pytest.approx(planes.mean((1, 2)) / 65535, rel=0.02)
    assert deviation == pytest.approx(planes.std((1, 2)) / 65535, rel=0.02)
