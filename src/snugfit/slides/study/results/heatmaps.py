"""Where in a slide the evidence for a class is."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import contourpy
import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy import ndimage

from snugfit.errors import InputError
from snugfit.slides.formats.pyramid import Rect
from snugfit.slides.scaling import overview
from snugfit.slides.slide import Slide
from snugfit.slides.study.models.patches import Patches, PatchFeatures
from snugfit.slides.study.results.predictions import Predictor, Source
from snugfit.slides.study.tasks.categories import Classes
from snugfit.slides.views import Matrix, stretch, translation, warped

_SMOOTHING = 64  # pixels: a single position of the map is noise
_THUMBNAIL = 2048
_USUAL_PATCH = 224
_MOST_SPOTS = 20
_CORE, _SKIRT = 0.75, 0.4  # of a peak's height over the median: its outline, and its slopes
_SURE = 4.0  # log-odds; a weaker peak is not drawn in the hottest colour
_RAMP = np.array([[0, 90, 255, 0], [0, 200, 120, 110], [255, 230, 0, 150], [255, 30, 0, 175]])


class HeatMap(NamedTuple):
    label: str
    evidence: NDArray[Any]  # smoothed; NaN outside the mask
    to_level_0: Matrix
    unit: str


def heat_map(
    predictor: Predictor,
    source: Source,
    about: int = 0,
    label: str | None = None,
    folds: Sequence[int] | None = None,
) -> HeatMap:
    """Returns the heat map of the target `about`: of its class `label`, or of the predicted one."""
    model, task, source = predictor.model, predictor.run.task, predictor.encoded(source)
    target, inputs = task.targets[about], model.inputs(source)
    if isinstance(target, Classes) and not label:
        label = target.cells(predictor.predict("the slide", [source], folds)[about][0])[0]
    maps = np.moveaxis(predictor.outputs(inputs | {"want": "map"}, folds), 1, -1)
    label, evidence = target.evidence(task.outputs(maps[..., :-1])[about], label)
    weights, tissue = maps[..., -1], inputs["tissue"][0, 0].numpy()
    if model.attention:  # what a position adds to the slide's score, relative to an even share
        evidence = evidence * weights * (weights[0] > 0).sum()
    evidence, inside = evidence.mean(0), weights.mean(0) > 0
    if isinstance(patches := inputs["pixels"], Patches):
        source = patches.with_features(None)
    if isinstance(source, PatchFeatures):
        (evidence, trust), to_level_0 = _on_a_grid(source, evidence.ravel(), source.coverage)
        kind = predictor.run.features
        inside, cell = (
            trust > 0,
            model.patch[0] if model.patch else (kind and kind.patch) or _USUAL_PATCH,
        )
    else:
        trust = (tissue if tissue.shape == inside.shape else inside).astype(np.float64)
        to_view = stretch(inside.shape[::-1], source.view.size)
        to_level_0, cell = source.to_level_0() @ to_view, to_view[0, 0]
    sums, shares = (
        ndimage.gaussian_filter(values, _SMOOTHING / cell, mode="constant")
        for values in (evidence * trust, trust)
    )
    smoothed = np.divide(sums, shares, out=np.full(sums.shape, np.nan), where=inside)
    return HeatMap(
        label, smoothed, to_level_0, "log-odds" if isinstance(target, Classes) else "score"
    )


def _on_a_grid(patches: PatchFeatures, *values: NDArray[Any]) -> tuple[NDArray[Any], Matrix]:
    """Returns a grid for each of the patches' values, and the transform from those to level 0."""
    if not len(patches.coords):
        raise InputError("the features have no coordinates, so there is no heat map")
    corner = patches.coords.min(0)
    columns, rows = ((patches.coords - corner) / patches.side).round().astype(int).T
    grids = np.zeros((len(values), rows.max() + 1, columns.max() + 1))
    grids[:, rows, columns] = values
    return grids, translation(*corner) @ np.diag([patches.side, patches.side, 1.0])


def picture(heat: HeatMap, slide: Slide, longest: int = _THUMBNAIL) -> Image.Image:
    thumbnail = Image.fromarray(overview(slide.header, longest))
    strength = np.nan_to_num(heat.evidence / max(_SURE, np.nanmax(heat.evidence))).clip(0)
    to_map = np.linalg.inv(heat.to_level_0) @ stretch(thumbnail.size, slide.header.size)
    levels = Image.fromarray((strength * 255).astype(np.uint8))
    overlay = warped(levels, thumbnail.size, to_map, Image.Resampling.BILINEAR)
    stops = np.linspace(0, 255, len(_RAMP))
    palette = np.stack([np.interp(range(256), stops, channel) for channel in _RAMP.T], axis=1)
    overlay.putpalette(palette.astype(np.uint8).tobytes(), "RGBA")
    return Image.alpha_composite(thumbnail.convert("RGBA"), overlay.convert("RGBA")).convert("RGB")


def hot_spots(heat: HeatMap, slide: Slide) -> dict[str, Any]:
    """Returns GeoJSON in QuPath's coordinates, which count from the corner of the scanned area.

    The strongest is always there, and the others if they speak for the class.
    """
    bounds = slide.header.bounds or Rect(0, 0, *slide.header.size)
    floor = np.nanmedian(heat.evidence)
    heights, features = np.nan_to_num(heat.evidence - floor, nan=-np.inf), list[Any]()
    is_peak = (heights == ndimage.maximum_filter(heights, 3)) & (heights >= 0)
    taken = np.zeros(heights.shape, bool)
    while len(features) < _MOST_SPOTS and (free := is_peak & ~taken).any():
        peak = np.unravel_index(np.where(free, heights, -1).argmax(), heights.shape)
        if features and heat.evidence[peak] <= 0:
            break
        core, skirt = (_around(peak, heights >= s * heights[peak]) for s in (_CORE, _SKIRT))
        outline = _outline(core & ~taken, peak, heat.to_level_0)
        outline = (outline - bounds[:2]).clip(0, bounds[2:])
        taken |= skirt
        properties = {
            "objectType": "annotation",
            "name": f"hot spot {len(features) + 1}",
            "classification": {"name": heat.label, "color": _RAMP[-1, :3].tolist()},
            "measurements": {heat.unit: float(heat.evidence[peak])},
        }
        if heat.evidence[peak] <= 0:
            properties["name"] = f"strongest spot, which speaks against {heat.label}"
            del properties["classification"]
        geometry = {"type": "Polygon", "coordinates": [outline.round(1).tolist()]}
        features.append({"type": "Feature", "geometry": geometry, "properties": properties})
    return {"type": "FeatureCollection", "features": features}


def _around(peak: tuple[Any, ...], flags: NDArray[Any]) -> NDArray[Any]:
    parts, _ = ndimage.label(flags)
    return parts == parts[peak]  # type: ignore[no-any-return]


def _outline(flags: NDArray[Any], peak: tuple[Any, ...], to_level_0: Matrix) -> NDArray[Any]:
    region = np.pad(ndimage.binary_fill_holes(_around(peak, flags)), 1)
    lines: Any = contourpy.contour_generator(z=region.astype(np.float64)).lines(0.5)
    points = max(lines, key=len) - 0.5  # less the padding, and to the centres of cells
    return points @ to_level_0[:2, :2].T + to_level_0[:2, 2]  # type: ignore[no-any-return]
