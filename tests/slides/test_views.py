"""Scales, augmentation and masks."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from slide_files import (
    PINK,
    assert_seamless,
    glass,
    halvings,
    region,
    stained,
    texture,
    write_ome,
)
from tiles import assert_close, float64
from torch import nn
from twins import Net, train

import snugfit
from snugfit import slides
from snugfit.errors import InputError

RGB = texture(900, 700)


@pytest.fixture
def flat(tmp_path):
    return write_ome(tmp_path / "flat.ome.tif", [RGB], mpp=0.5)


@pytest.mark.parametrize("mpp", [0.37, 0.501, 0.8, 1.0, 1.9, 7.3])
def test_resampling_equals_a_resize_of_the_whole(mpp, flat):
    slide = slides.open(flat, mpp)
    size = round(450 / mpp), round(350 / mpp)
    want = Image.fromarray(RGB).resize(size, Image.Resampling.BICUBIC, reducing_gap=2)
    gaps = abs(assert_seamless(slide).astype(int) - np.asarray(want))
    assert gaps.max() <= 2  # each of Pillow's two passes rounds to 8 bits
    assert gaps.mean() < 0.05


@pytest.mark.parametrize(("mpp", "level"), [(0.5, 0), (0.9, 0), (1, 1), (1.5, 1), (2, 2), (9, 2)])
def test_it_reads_the_coarsest_level_that_is_fine_enough(mpp, level, tmp_path):
    levels = [np.full_like(pixels, number) for number, pixels in enumerate(halvings(RGB, 3))]
    assert (region(slides.open(write_ome(tmp_path / "a.ome.tif", levels), mpp)) == level).all()


def test_a_scale_needs_the_files_own(tmp_path):
    Image.fromarray(RGB).save(path := tmp_path / "a.png")
    with pytest.raises(InputError, match="--slide-mpp"):
        slides.open(path, 1.0)
    assert slides.open(path, 1.0, slide_mpp=0.25).shape == (1, 3, 175, 225)


@pytest.mark.parametrize("mpp", [0, -1, float("nan"), float("inf"), 1e-300])
def test_an_absurd_scale_is_refused(mpp, flat):
    with pytest.raises(InputError, match="microns"):
        slides.open(flat, mpp)


def test_flips_and_turns_are_the_eight_of_numpy(flat):
    eight = {np.rot90(image, n).tobytes() for image in (RGB, RGB[::-1]) for n in range(4)}
    drawn = (slides.open(flat).augmented(seed, ["flip", "turn"]) for seed in range(24))
    assert {region(slide).tobytes() for slide in drawn} == eight


@pytest.mark.parametrize("kind", ["rotate", "shift", "colour", "stain"])
def test_a_draw_is_the_same_in_every_box_and_differs_from_the_next(kind, flat):
    one, again, other = (slides.open(flat).augmented(seed, kind) for seed in (1, 1, 2))
    np.testing.assert_array_equal(assert_seamless(one), region(again))
    assert not np.array_equal(region(one), region(other))


@pytest.mark.parametrize("kind", ["colour", "stain"])
def test_jitter_is_mild(kind, flat):
    assert 0.3 < abs(region(slides.open(flat).augmented(0, kind)) - RGB.astype(int)).mean() < 12


def test_a_rotation_equals_pillows_of_the_whole(flat):
    slide = slides.open(flat).augmented(5, "rotate")
    numbers = slide.view.to_slide[:2].flatten()
    whole = Image.fromarray(RGB).transform(
        slide.view.size, Image.Transform.AFFINE, numbers, Image.BILINEAR, fillcolor="white"
    )
    assert abs(region(slide).astype(int) - np.asarray(whole)).max() <= 1
    assert (region(slide) != 255).any(2).sum() == pytest.approx(900 * 700, rel=0.01)


def biopsy(ink=None):
    pixels = glass(900, 700)
    pixels[200:500, 300:700] = stained(PINK, 400, 300)
    pixels[300:360, 400:460] = glass(60, 60)  # a lumen
    if ink:
        pixels[40:90, 100:800] = pixels[40:650, 100:140] = ink
    return pixels


@pytest.mark.parametrize("ink", [None, (40, 130, 90), (30, 70, 190), (30, 30, 35), (210, 40, 50)])
def test_the_mask_is_the_tissue_without_pen_marks(ink, tmp_path):
    Image.fromarray(pixels := biopsy(ink)).save(tmp_path / "a.png")
    slide = slides.open(tmp_path / "a.png").masked()
    left, top = slide.view.to_slide[:2, 2].astype(int)
    assert 270 <= left <= 300
    assert 170 <= top <= 200
    assert slide.shape[2] <= 360
    assert slide.shape[3] <= 460
    inside = assert_seamless(slide)[200 - top :, 300 - left :][:300, :400]
    np.testing.assert_array_equal(inside, pixels[200:500, 300:700])


def test_a_picture_with_no_glass_is_all_tissue(tmp_path):
    Image.fromarray(pixels := stained(PINK, 500, 400)).save(tmp_path / "a.png")
    np.testing.assert_array_equal(region(slides.open(tmp_path / "a.png").masked()), pixels)


def test_fluorescence_is_masked_to_black(tmp_path):
    pixels = glass(900, 700) - 233
    pixels[100:300, 100:300, 2] = pixels[500:600, 600:800, 2] = 90
    Image.fromarray(pixels).save(tmp_path / "a.png")
    found = region(slides.open(tmp_path / "a.png").masked())
    assert (found[..., 2] == 90).sum() == 200 * 300
    assert not found[-100:, :300].any()


def test_bare_glass_is_refused(tmp_path):
    Image.fromarray(glass(300, 300)).save(tmp_path / "a.png")
    with pytest.raises(InputError, match="no tissue"):
        slides.open(tmp_path / "a.png").masked()


def square(left, top, side):
    return [[left + x * side, top + y * side] for x, y in ((0, 0), (1, 0), (1, 1), (0, 1), (0, 0))]


def test_contours_are_in_level_0_pixels_and_follow_every_draw(flat, tmp_path):
    rings = [square(200, 100, 400), square(300, 200, 100)]
    feature = {"type": "Feature", "geometry": {"type": "Polygon", "coordinates": rings}}
    path = tmp_path / "a.geojson"
    path.write_text(json.dumps({"features": [feature]}), encoding="utf-8-sig")
    slide = slides.open(flat, 1.0).masked(path)
    assert slide.shape[2:] == pytest.approx((200, 200), abs=1)
    assert (region(slide)[52:98, 52:98] == 255).all()
    for seed in range(4):
        drawn = slide.augmented(seed, ["flip", "turn", "rotate", "stain", "colour"])
        assert (region(drawn) != 255).any(2).sum() == pytest.approx(200**2 - 50**2, rel=0.02)


def test_a_mask_may_be_a_smaller_picture_of_ones(flat, tmp_path):
    mask = np.zeros((70, 90), "u1")
    mask[10:30, 20:60] = 1
    Image.fromarray(mask).save(tmp_path / "mask.png")
    found = region(slides.open(flat).masked(tmp_path / "mask.png"))
    np.testing.assert_array_equal(found, RGB[100:300, 200:600])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{", "neither GeoJSON"),
        ("[]", "marks nothing"),
        (json.dumps({"type": "Polygon", "coordinates": [square(5000, 5000, 9)]}), "marks nothing"),
        (json.dumps({"type": "Polygon", "coordinates": [square(0, 0, 1e30)]}), "far outside"),
        (json.dumps({"type": "Polygon", "coordinates": [[[None, 1]] * 3]}), "not a number"),
        (json.dumps({"type": "Polygon", "coordinates": [[1, 2]]}), "three or more"),
    ],
)
def test_bad_contours(text, cause, flat, tmp_path):
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(InputError, match=rf"a\.json: .*{cause}"):
        slides.open(flat).masked(tmp_path / "a.json")


def test_a_fitted_model_trains_on_a_slide_as_plain_pytorch_does_on_its_pixels(tmp_path):
    slide = slides.open(write_ome(tmp_path / "a.ome.tif", [biopsy()]), 0.4).masked().augmented(1)

    def model():
        torch.manual_seed(0)
        layers = nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 2, 3, 2)
        return Net(lambda n, x: n.layers(x.double()).mean((2, 3)), layers=nn.Sequential(*layers))

    with float64():
        want = train(model(), slide.read(tuple(slice(0, n) for n in slide.shape)))
        fitted = snugfit.fit(model(), "40MiB")
        assert_close(train(fitted, slide), want)
    report = snugfit.report(fitted)
    snugfit.release(fitted)
    assert report.tiles > 1
    assert report.input_seconds > 0
    assert slide.resident_bytes < report.planned_peak
