"""Sorts the images of a TIFF into scenes, their pyramid levels, and labels and overviews."""

import re
from collections.abc import Callable
from itertools import product
from math import isclose, prod

import numpy as np

from snugfit.errors import InputError
from snugfit.slides.formats.levels import is_reduction, unpadded
from snugfit.slides.formats.pyramid import Rect, Size
from snugfit.slides.formats.tiff_image import TiffImage

LARGEST = 0  # as the number of a scene

_ASSOCIATED = re.compile(r"(?<![a-z])(label|macro|thumbnail|overview|preview)(?![a-z])", re.I)
_OVERVIEW = 4  # times as coarse as the scan, or more
_PROBES, _PROBE = 5, 8  # a grid of patches, and their side in the smaller of two images
_MOST_PROBED = 64  # times as large as the smaller image


def pyramid_of(images: list[TiffImage], scene: int | None) -> dict[int, Size]:
    """Returns the levels of a scene, finest first: the index of each image, and its true size.

    Scenes count from 1. A file with several needs a `scene`.
    """
    here = [image for image in images if image.is_here] or images
    scans = [image for image in here if not _is_associated(image)] or here
    scenes: list[TiffImage] = []
    for image in sorted(scans, key=lambda image: -prod(image.size)):
        if not scenes or _is_another_scene(image, scenes):
            scenes.append(image)
    scenes.sort(key=images.index)
    base = scenes[chosen_scene(len(scenes), lambda at: scenes[at].size, scene)]
    levels = [
        image
        for image in scans
        if image not in scenes
        and (image.channels, image.key.dtype) == (base.channels, base.key.dtype)
        and (image.series == base.series or (len(scenes) == 1 and _is_tiled_level(image)))
    ]
    levels.sort(key=lambda image: -prod(image.size))
    sizes = unpadded(base.size, [(image.size, _tile(image)) for image in levels])
    usable = {images.index(image): size for image, size in zip(levels, sizes, strict=True) if size}
    return {images.index(base): base.size} | usable


def check_only_scene(scene: int | None) -> None:
    if scene and scene > 1:
        raise InputError(f"it is read as one scene, so it has no scene {scene}")


def chosen_scene(count: int, size_of: Callable[[int], Size], scene: int | None) -> int:
    """Returns the index of a scene, among `count`."""
    if count == 1:
        check_only_scene(scene)
    if count == 1 or scene == LARGEST:
        return max(range(count), key=lambda at: prod(size_of(at)))
    if scene is None or scene > count:
        sizes = ("{}: {} x {}".format(at + 1, *size_of(at)) for at in range(min(count, 10)))
        raise InputError(
            f"it has {count} scenes ({', '.join(sizes)}). Choose one with --scene (in "
            "Python, scene=), or give each a row of the sheet, with a column `scene`."
        )
    return scene - 1


def is_named_as_associated(name: str) -> bool:
    return bool(_ASSOCIATED.search(name))


def _is_associated(image: TiffImage) -> bool:
    """Returns whether it is named as a label, a macro photograph or the like."""
    description = image.key.description
    is_caption = len(description) < 200 and not description.startswith(("{", "<"))
    return is_named_as_associated(f"{image.name} {description * is_caption}")


def _is_marked_as_level(image: TiffImage) -> bool:
    return bool(image.key.is_reduced or image.key.is_subifd)


def _is_tiled_level(image: TiffImage) -> bool:
    """Returns whether an image is a tiled level. tifffile does not take a padded level for one, and
    lists it as a series of its own."""
    return _is_marked_as_level(image) and image.key.is_tiled and not image.key.is_mask


def _tile(image: TiffImage) -> Size:
    return image.piece if image.key.is_tiled else (1, 1)


def _is_another_scene(image: TiffImage, larger: list[TiffImage]) -> bool:
    if _is_marked_as_level(image) or image.key.is_mask:
        return False
    if any(_is_smaller_copy(image, scene) for scene in larger):
        return False
    first = larger[0]
    if image.scale and first.scale:
        return image.scale[0] < _OVERVIEW * first.scale[0]
    # An unnamed label or thumbnail is small, and lacks the scan's scale or its tiles.
    is_plainer = bool(first.scale) or not image.key.is_tiled
    return not (is_plainer and 4 * prod(image.size) <= prod(first.size))


def _is_smaller_copy(image: TiffImage, scene: TiffImage) -> bool:
    """Returns whether it is a level that the file does not mark as one."""
    (size,) = unpadded(scene.size, [(image.size, _tile(image))])
    size = size or image.size
    factor = scene.size[0] / size[0]
    if factor < 1.4 or not is_reduction(scene.size, size) or image.channels != scene.channels:
        return False
    own, scenes = (it.scale and it.scale[0] for it in (image, scene))
    if factor > _MOST_PROBED or (own and scenes and isclose(own, scenes * factor, rel_tol=0.05)):
        return True
    small, large = _probes(image, size, size), _probes(scene, scene.size, size)
    # Some writers repeat level 0's scale, but flat images are then no proof of a copy.
    if own and own == scenes and not np.ptp(large, axis=0).any():
        return False
    return bool(abs(small - large).mean() <= 0.04 * large.max())


def _probes(image: TiffImage, size: Size, smaller: Size) -> np.ndarray:
    """Returns the mean colours of a grid of patches that are `_PROBE` pixels in `smaller`."""
    image.check()
    width, height = (min(n, round(_PROBE * n / m)) for n, m in zip(size, smaller, strict=True))
    shares = np.linspace(0.1, 0.9, _PROBES)
    corners = product(shares * (size[0] - width), shares * (size[1] - height))
    patches = (image.read(Rect(round(x), round(y), width, height)) for x, y in corners)
    return np.array([patch.mean((0, 1)) for patch in patches])
