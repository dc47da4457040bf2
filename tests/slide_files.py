"""Makes small slides."""

import numpy as np
import tifffile
import zarr
from PIL import Image

PINK, PURPLE = (225, 140, 190), (120, 70, 160)


def texture(width, height, seed=0):
    """Smooth enough to compare resamplings on, and nowhere the same twice."""
    coarse = np.random.default_rng(seed).integers(
        0, 256, (height // 6 + 2, width // 6 + 2, 3), "u1"
    )
    return np.array(Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC))


def glass(width, height, seed=0):
    return np.random.default_rng(seed).integers(236, 244, (height, width, 3), "u1")


def stained(colour, width, height, seed=0):
    noise = texture(width, height, seed).mean(2, keepdims=True) / 4 - 32
    return (noise + colour).clip(0, 255).astype("u1")


def halvings(pixels, count):
    return [np.asarray(Image.fromarray(pixels).reduce(2**n)) for n in range(count)]


def write_ome(path, levels, mpp=0.5, unit="µm"):
    scale = {f"PhysicalSize{a}{u}": v for a in "XY" for u, v in (("", mpp), ("Unit", unit))}
    with tifffile.TiffWriter(path, ome=True) as file:
        file.write(levels[0], subifds=len(levels) - 1, tile=(64, 64), metadata=scale)
        for level in levels[1:]:
            file.write(level, subfiletype=1, tile=(64, 64))
    return path


def write_channels(path, planes, names=None, mpp=0.5, **metadata):
    """An OME-TIFF of channels x height x width, with two levels."""
    metadata |= {"axes": "CYX", "PhysicalSizeX": mpp, "PhysicalSizeY": mpp}
    metadata |= {"Channel": {"Name": names}} if names else {}
    options = {"tile": (64, 64), "photometric": "minisblack"}
    with tifffile.TiffWriter(path, ome=True) as file:
        file.write(planes, subifds=1, metadata=metadata, **options)
        file.write(planes[:, ::2, ::2], subfiletype=1, **options)
    return path


def write_zarr(path, planes, names=None, version="0.5", axes="cyx", name="", **options):
    """An OME-Zarr of channels x height x width, at half a micron per pixel, with two levels."""
    group = zarr.open_group(path, mode="w", zarr_format=3 if version == "0.5" else 2)
    kinds = {"t": "time", "c": "channel"}
    described = {"name": name, "datasets": []}
    described["axes"] = [
        {"name": axis, "type": kinds[axis]}
        if axis in kinds
        else {"name": axis, "type": "space", "unit": "micrometer"}
        for axis in axes
    ]
    for number in range(2):
        level = planes[None, :, None, :: 2**number, :: 2**number]
        level = np.einsum(f"tczyx->{axes}", level).astype(planes.dtype)
        chunks = [64 if axis in "yx" else 1 for axis in axes]
        group.create_array(f"s{number}", data=level, chunks=chunks, **options)
        scale = {"type": "scale", "scale": [2**number / 2 if axis in "yx" else 1 for axis in axes]}
        described["datasets"].append({"path": f"s{number}", "coordinateTransformations": [scale]})
    metadata = {"multiscales": [described]}
    metadata |= {"omero": {"channels": [{"label": label} for label in names]}} if names else {}
    described["version"] = version
    group.attrs.update({"ome": metadata | {"version": version}} if version == "0.5" else metadata)
    return path


def write_svs(path, levels, mpp=0.5):
    described = f"Aperio Image Library v1\n|AppMag = 20|MPP = {mpp}"
    with tifffile.TiffWriter(path) as file:
        for level in levels:
            options = {"tile": (240, 240), "compression": "jpeg", "metadata": None}
            file.write(level, description=described, **options)
    return path


def write_scn(path, pixels, canvas, corner):
    """A Leica file at one micron per pixel, whose one scanned area is at `corner` of its canvas.

    OpenSlide crashes without some of these fields.
    """

    def size(width, height, unit=1):
        return f'sizeX="{width * unit}" sizeY="{height * unit}"'

    own = pixels.shape[1::-1]
    described = f"""<?xml version="1.0"?>
    <scn xmlns="http://www.leica-microsystems.com/scn/2010/10/01">
      <collection {size(*canvas, 1000)}><barcode>MQ==</barcode><image>
        <creationDate>2024-05-06T07:08:09.00Z</creationDate><device model="SCN400" version="1"/>
        <pixels {size(*own)}><dimension {size(*own)} r="0" ifd="0"/></pixels>
        <view {size(*own, 1000)} offsetX="{corner[0]}000" offsetY="{corner[1]}000"/>
        <scanSettings>
          <objectiveSettings><objective>10</objective></objectiveSettings>
          <illuminationSettings>
            <numericalAperture>0.3</numericalAperture>
            <illuminationSource>brightfield</illuminationSource>
          </illuminationSettings>
        </scanSettings>
      </image></collection>
    </scn>"""
    scale = {"resolution": (1e4, 1e4), "resolutionunit": "centimeter"}
    tifffile.imwrite(path, pixels, tile=(64, 64), description=described, metadata=None, **scale)
    return path


def region(slide, rows=slice(None), columns=slice(None)):
    found = slide.read((slice(0, 1), slice(0, 3), rows, columns))
    return (found[0].permute(1, 2, 0) * 255).round().byte().numpy()


def assert_seamless(slide, seed=0):
    """Each box is read from a twin with empty caches."""
    whole, rng = region(slide.closed()), np.random.default_rng(seed)
    for _ in range(4):
        rows, columns = (slice(*sorted(rng.integers(0, n + 1, 2))) for n in whole.shape[:2])
        np.testing.assert_array_equal(region(slide.closed(), rows, columns), whole[rows, columns])
    return whole
