"""Annotations become labels, and labels become files, with no pixel lost or moved."""

import json

import numpy as np
import pytest
import shapely
import tifffile
from PIL import Image
from scipy import ndimage
from slide_files import texture, write_ome, write_scn, write_zarr

from snugfit import slides
from snugfit.errors import InputError
from snugfit.slides.segmentation.annotations import read_annotation
from snugfit.slides.segmentation.classes import ClassRules
from snugfit.slides.segmentation.label_files import write_geojson, write_ome_tiff
from snugfit.slides.segmentation.label_image import IGNORED, LabelImage
from snugfit.slides.segmentation.regions import Regions, Truth, regions_of

CLASSES = ["background", "tumour", "<stroma> & é"]
WIDTH, HEIGHT = 1100, 1060  # four chunks


@pytest.fixture(scope="module")
def slide(tmp_path_factory):
    path = tmp_path_factory.mktemp("slide") / "a.ome.tif"
    return slides.open(write_ome(path, [np.zeros((HEIGHT, WIDTH, 3), "u1")]))


def labels_of(path, slide, *renamed, unannotated="background"):
    rules = ClassRules(renamed, unannotated)
    image, names = read_annotation(path, slide, rules)
    return Truth(image, rules.lookup(names, CLASSES)).read(image.whole)


def box(left, top, right, bottom):
    return [[left, top], [right, top], [right, bottom], [left, bottom], [left, top]]


def write_qupath(path, *shapes):
    def feature(name, *rings):
        properties = {"objectType": "annotation"} | (
            {"classification": {"name": name}} if name else {}
        )
        geometry = {"type": "Polygon", "coordinates": rings}
        return {"type": "Feature", "geometry": geometry, "properties": properties}

    path.write_text(json.dumps([feature(*shape) for shape in shapes]))
    return path


def test_a_pixel_is_inside_if_shapely_says_that_its_centre_is(slide, tmp_path):
    rng, angles = np.random.default_rng(0), np.linspace(0, 2 * np.pi, 90, endpoint=False)
    circle = np.stack([np.cos(angles), np.sin(angles)], 1)
    rings = [1010 + circle * rng.uniform(*radii, (90, 1)) for radii in ((50, 120), (10, 45))]
    path = write_qupath(tmp_path / "a.geojson", ("Tumour \0", *(ring.tolist() for ring in rings)))
    rows, columns = np.mgrid[880:HEIGHT, 880:WIDTH] + 0.5
    want = shapely.contains_xy(shapely.Polygon(rings[0], rings[1:]), columns, rows)
    found = labels_of(path, slide)
    np.testing.assert_array_equal(found[880:, 880:], want)
    assert found.sum() == want.sum()


WANT = np.zeros((HEIGHT, WIDTH), "u1")
WANT[100:1040, 200:1080] = 1
WANT[300:500, 400:600] = 2
WANT[600:700, 400:600] = 0
OUTER, INNER, HOLE = box(200, 100, 1080, 1040), box(400, 300, 600, 500), box(400, 600, 600, 700)


def write_asap(path):
    def annotation(group, ring, kind="Polygon"):
        points = (f'<Coordinate Order="{n}" X="{x},0" Y="{y}"/>' for n, (x, y) in enumerate(ring))
        inner = f"<Coordinates>{''.join(sorted(points))}</Coordinates>"
        return f'<Annotation Type="{kind}" PartOfGroup="{group}">{inner}</Annotation>'

    shapes = [("_1", INNER[:4], "Rectangle"), ("_2", HOLE), ("_0", OUTER), ("_1", HOLE, "PointSet")]
    body = "".join(annotation(*shape) for shape in shapes)
    path.write_text(f"<ASAP_Annotations><Annotations>{body}</Annotations></ASAP_Annotations>")


def write_palette(path):
    image = Image.fromarray(WANT[::2, ::2])
    image.putpalette([255, 255, 255, 200, 0, 0, 0, 200, 0])
    image.save(path)


COLOURS = np.array([[0, 0, 0], [255, 0, 0], [9, 9, 9]], "u1")
FILES = {
    "a.geojson": (lambda path: write_qupath(path, ("b", INNER), ("a", OUTER, HOLE)), "a", "b"),
    "a.xml": (write_asap, "_0", "_1"),
    "small.png": (Image.fromarray(WANT[::20, ::20] * 100).save, "100", "200"),
    "palette.png": (write_palette, "1", "2"),
    "colours.png": (Image.fromarray(COLOURS[WANT[::4, ::4]]).save, "#FF0000", "9"),
    "pyramid.ome.tif": (lambda path: write_ome(path, [WANT, 0 * WANT[::2, ::2]]), "1", "2"),
    "floats.tif": (lambda path: tifffile.imwrite(path, WANT[::2, ::2].astype("f4")), "1", "2"),
    "planes.tif": (lambda path: tifffile.imwrite(path, np.uint8([WANT == 1, WANT == 2])), "1", "2"),
    "labels.zarr": (lambda path: write_zarr(path, WANT[None, ::10, ::10], axes="yx"), "1", "2"),
}


@pytest.mark.parametrize("name", FILES)
def test_every_format_gives_the_same_labels(name, slide, tmp_path):
    write, first, second = FILES[name]
    write(tmp_path / name)
    renamed = f"{first}=tumour", f"{second}={CLASSES[2]}", "_2=Background"
    np.testing.assert_array_equal(labels_of(tmp_path / name, slide, *renamed), WANT)
    coarser = labels_of(tmp_path / name, slide.at(2.5), *renamed)
    np.testing.assert_array_equal(coarser, WANT[2::5, 2::5])


def test_what_is_not_annotated_can_be_left_out(slide, tmp_path):
    path = write_qupath(tmp_path / "a.json", ("tumour", INNER), ("Ignore*", HOLE), ("cell", OUTER))
    want = np.where(WANT == 2, 1, IGNORED)
    np.testing.assert_array_equal(labels_of(path, slide, "cell=skip", unannotated="ignore"), want)
    want[WANT == 1] = 0
    np.testing.assert_array_equal(labels_of(path, slide, "cell=Region"), want)
    with pytest.raises(InputError, match=r"'cell', which training never saw.*--rename"):
        labels_of(path, slide)


@pytest.mark.parametrize(
    ("name", "write", "cause"),
    [
        ("a.png", Image.fromarray(WANT[:600]).save, "not the shape of its slide"),
        ("a.png", Image.fromarray(texture(110, 106)).save, "more than 64 classes"),
        ("a.png", Image.fromarray(np.dstack([0 * WANT, WANT])).save, "marks are black"),
        ("a.jpg", Image.fromarray(WANT).save, "JPEG"),
        ("a.tif", lambda path: tifffile.imwrite(path, np.stack([WANT] * 2)), "several planes"),
        ("a.json", lambda path: write_qupath(path, ("a", box(0, 0, 4000, 4000))), "another slide"),
        ("a.json", lambda path: path.write_text('{"type": "Point"}'), "only points"),
        ("a.xml", lambda path: path.write_text("<Annotations/>"), "not ASAP's"),
        ("a.xml", lambda path: path.write_text("<ASAP_Annotations>"), "not XML"),
    ],
)
def test_an_annotation_that_does_not_match_its_slide(name, write, cause, slide, tmp_path):
    write(tmp_path / name)
    with pytest.raises(InputError, match=f"{name}: .*{cause}"):
        labels_of(tmp_path / name, slide)


def test_written_files_hold_every_pixel_and_have_no_seams(slide, tmp_path):
    noise = np.random.default_rng(0).normal(size=(200, 200))
    labels, image = WANT.copy(), LabelImage((WIDTH, HEIGHT))
    labels[-200:, -200:] = np.digitize(ndimage.gaussian_filter(noise, 2), [-0.05, 0.05])
    labels[1010:1040, 1010:1040] = np.digitize(noise[:30, :30], [-0.5, 0.5])
    image.write(0, 0, labels)
    write_ome_tiff(tmp_path / "a.ome.tif", image, slide, CLASSES)
    with tifffile.TiffFile(tmp_path / "a.ome.tif") as file:
        first, second = (level.asarray() for level in file.series[0].levels)
        named = tifffile.xml2dict(file.ome_metadata)["OME"]["StructuredAnnotations"]
    np.testing.assert_array_equal(first, labels)
    np.testing.assert_array_equal(second, labels[::4, ::4])
    assert [it["value"] for it in named["MapAnnotation"]["Value"]["M"]] == CLASSES
    assert slides.open(tmp_path / "a.ome.tif").mpp == 0.5

    write_geojson(path := tmp_path / "a.geojson", image, slide, CLASSES)
    features = json.loads(path.read_text())["features"]
    assert all(shapely.geometry.shape(it["geometry"]).is_valid for it in features)
    assert len(features) == sum(ndimage.label(labels == label)[1] for label in (1, 2))
    np.testing.assert_array_equal(labels_of(path, slide), labels)


def test_all_files_count_from_the_right_corner_of_a_slide_with_bounds(tmp_path):
    slide = slides.open(
        write_scn(tmp_path / "a.scn", texture(600, 400), (1200, 1000), (500, 550)), 2
    )
    want, image = np.zeros((500, 600), "u1"), LabelImage((600, 500))
    want[325:425, 350:500] = 1
    image.write(0, 0, want)
    write_geojson(tmp_path / "a.json", image, slide, CLASSES)
    assert shapely.from_geojson((tmp_path / "a.json").read_text()).bounds == (200, 100, 500, 300)
    Image.fromarray(want[275:475, 250:550]).save(tmp_path / "a.png")
    for name in "a.json", "a.png":
        np.testing.assert_array_equal(labels_of(tmp_path / name, slide, "1=tumour"), want)


@pytest.mark.parametrize("kinds", [(), ("flip", "turn", "shift"), ("rotate",)])
def test_regions_cover_the_mask_once_and_labels_follow_their_pixels(kinds, tmp_path):
    labels = np.kron(
        np.random.default_rng(0).integers(0, 3, (10, 14), "u1"), np.ones((30, 30), "u1")
    )
    whole = slides.open(write_ome(tmp_path / "a.ome.tif", [np.dstack([labels * 100] * 3)]))
    slide = whole.masked(
        write_qupath(tmp_path / "a.json", ("", box(10, 20, 400, 290), box(50, 50, 90, 90)))
    )
    (image := LabelImage(slide.extent)).write(0, 0, labels)
    regions = list(regions_of(slide, Truth(image, np.arange(3, dtype="u1")), 200))
    on_mask = np.asarray(slide.mask.image()) > 0
    assert len(regions) == 4
    assert sum(it.counts for it in regions)[:3].tolist() == np.bincount(labels[on_mask]).tolist()
    seen = 0
    for inputs, _ in Regions(regions, 4, kinds):
        pixels, found = (
            inputs["pixels"].read((slice(None),) * 4)[0, 0],
            inputs["labels"].read((slice(None),) * 3)[0],
        )
        counted = found != IGNORED
        agree = (pixels.numpy() * 2.55).round()[counted] == found[counted]
        assert agree.mean() >= (0.97 if "rotate" in kinds else 1)
        seen += counted.sum()
    assert seen == pytest.approx(on_mask.sum(), rel=0.12 if kinds else 0)
