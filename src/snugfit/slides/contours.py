"""Reads the polygons of QuPath's or other GeoJSON and of ASAP's XML, and draws them."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from snugfit.errors import InputError
from snugfit.slides.formats.pyramid import LONGEST_SIDE, Rect, Size
from snugfit.units import MiB

Ring = NDArray[np.float64]  # points x 2

CONTOUR_SUFFIXES = ".json", ".geojson", ".xml"

_LARGEST_FILE = 256 * MiB
_QUPATH_PROPERTIES = {"objectType", "object_type", "isLocked", "classification"}
_WITHOUT_AREA = "Point", "MultiPoint", "LineString", "MultiLineString"
_ASAP_WITHOUT_AREA = "Dot", "PointSet", "Measurement"
_CLASS_PROPERTIES = "classification", "class", "class_name", "label"


class Polygon(NamedTuple):
    rings: list[Ring]  # the outline, and then the holes
    is_from_qupath: bool = False
    name: str = ""  # of its class, if it has one


def read_polygons(path: Path) -> list[Polygon]:
    if path.stat().st_size > _LARGEST_FILE:
        raise InputError(f"it is larger than {_LARGEST_FILE // MiB} MiB")
    shapes = (_asap_shapes if path.suffix.lower() == ".xml" else _geojson_shapes)(path)
    if shapes and not any(shapes):
        raise InputError("it has only points and open lines, which enclose nothing")
    return list(filter(None, shapes))


def drawn(polygons: list[Polygon], slide: Size, bounds: Rect | None, size: Size) -> Image.Image:
    """Returns a picture of `size` that covers the slide, and is 255 inside the polygons."""
    mask, origin = Image.new("L", size), origin_of(polygons, bounds)
    for polygon in polygons:
        rings = [(ring + origin) * np.divide(size, slide) - 0.5 for ring in polygon.rings]
        corner = np.floor(rings[0].min(0)).clip(0, size).astype(int)
        extent = np.ceil(rings[0].max(0) + 1).clip(0, size).astype(int) - corner
        # Drawn apart, so that its holes leave other polygons alone.
        shape = Image.new("L", tuple(extent.tolist()))
        for number, ring in enumerate(rings):
            points = np.rint(ring - corner).flatten().tolist()
            ImageDraw.Draw(shape).polygon(points, fill=0 if number else 255)
        mask.paste(255, tuple(corner.tolist()), shape)
    return mask


def origin_of(polygons: list[Polygon], bounds: Rect | None) -> tuple[int, int]:
    """Returns the level-0 pixel that the coordinates count from.

    QuPath counts from the corner of the scanned area, unless it was told not to crop, and most
    other programs count from that of level 0. Nobody draws mostly outside the scanned area.
    """
    if not (bounds and polygons):
        return 0, 0
    usual, other = (0, 0), (bounds.x, bounds.y)
    if any(polygon.is_from_qupath for polygon in polygons):
        usual, other = other, usual
    lows, highs = (np.array([f(it.rings[0], 0) for it in polygons]) for f in (np.min, np.max))

    def share_inside(origin: tuple[int, int]) -> float:
        start = np.subtract(bounds[:2], origin)
        sides = highs.clip(start, start + bounds[2:]) - lows.clip(start, start + bounds[2:])
        return float(sides.prod(1).sum() / max(1, (highs - lows).prod(1).sum()))

    return other if share_inside(usual) < 0.5 < share_inside(other) else usual


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Refuses a JSON object that repeats a member which holds shapes. JSON readers keep the last of
    two members with one name, which would drop polygons."""
    members = dict(pairs)
    if len(members) < len(pairs):
        for name in "features", "geometries", "geometry", "coordinates":
            if any(key == name and value != members[name] for key, value in pairs):
                raise InputError(f"an object has two members named {name!r}")
    return members


def _ring(points: Any) -> Ring:
    if not isinstance(points, list) or len(points) < 3 or not all(map(_is_point, points)):
        raise InputError("a ring of a polygon must have three or more points, each an x and a y")
    try:
        ring = np.array([point[:2] for point in points], np.float64)
    except (ValueError, TypeError):
        ring = np.array(np.nan)
    if np.isnan(ring).any():
        raise InputError("a polygon has a coordinate that is not a number")
    if not (abs(ring) <= 2 * LONGEST_SIDE).all():
        raise InputError("a polygon has a point far outside any slide")
    return ring


def _is_point(item: Any) -> bool:
    return isinstance(item, list) and len(item) >= 2


def _asap_shapes(path: Path) -> list[Polygon | None]:
    try:
        root = ElementTree.parse(path).getroot()
    except ElementTree.ParseError as error:
        raise InputError(f"it is not XML ({error})") from None
    if root.tag != "ASAP_Annotations":
        raise InputError(f"it is not ASAP's XML: it starts with {root.tag!r}. Export GeoJSON.")
    return list(map(_asap_polygon, root.iter("Annotation")))


def _asap_polygon(annotation: ElementTree.Element) -> Polygon | None:
    corners = sorted(annotation.iter("Coordinate"), key=lambda it: int(it.get("Order", 0)))
    if annotation.get("Type") in _ASAP_WITHOUT_AREA or len(corners) < 3:
        return None
    # ASAP writes the decimal mark of the user's language.
    points = [[corner.get(axis, "").replace(",", ".") for axis in "XY"] for corner in corners]
    group = annotation.get("PartOfGroup", "None")
    return Polygon([_ring(points)], name="" if group == "None" else group)


def _geojson_shapes(path: Path) -> list[Polygon | None]:
    try:
        document = json.loads(path.read_bytes(), object_pairs_hook=_without_repeats)
        return list(_shapes(document, Polygon([])))
    except InputError:
        raise
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        raise InputError(f"it is neither GeoJSON nor a picture ({error})") from None


def _shapes(item: Any, feature: Polygon) -> Iterator[Polygon | None]:
    """Yields polygons with the properties of `feature`, and None for points and open lines."""
    match item:
        case [*members] | {"features": [*members]} | {"geometries": [*members]}:
            for member in members:
                yield from _shapes(member, feature)
        case {"geometry": geometry}:
            given = item.get("properties")
            properties = given if isinstance(given, dict) else {}
            is_marked = bool(_QUPATH_PROPERTIES & {*properties})
            is_from_qupath = is_marked or item.get("id") == "PathAnnotationObject"
            yield from _shapes(geometry, Polygon([], is_from_qupath, _class_name(properties)))
        case {"type": "Polygon", "coordinates": [*rings]}:
            if rings:
                yield feature._replace(rings=list(map(_ring, rings)))
        case {"type": "MultiPolygon" | "MultiLineString" as kind, "coordinates": [*parts]}:
            for part in parts:
                yield from _shapes(
                    {"type": kind.removeprefix("Multi"), "coordinates": part}, feature
                )
        case {"type": "LineString", "coordinates": [first, _, _, *_, last]} if first == last:
            yield feature._replace(rings=[_ring(item["coordinates"])])
        case {"type": kind} if kind in _WITHOUT_AREA:
            yield None
        case None:  # a feature with no geometry
            pass
        case _:
            raise InputError(f"{json.dumps(item)[:80]} is not a GeoJSON feature or geometry")


def _class_name(properties: dict[str, Any]) -> str:
    match next((properties[key] for key in _CLASS_PROPERTIES if key in properties), None):
        case {"names": [*parts]}:  # one of QuPath's derived classes
            return ": ".join(map(str, parts))
        case {"name": name} | (str() | int() as name):
            return "" if name is None else str(name)
    return ""
