"""Pictures that are small enough to go inside the page."""

import io
from base64 import b64encode
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from snugfit.slides.report.records import Picture


def data_url(content: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{b64encode(content).decode()}"


def thumbnail(source: Image.Image | Path | None, side: int) -> str | None:
    """Returns a JPEG's data URL, or None if there is no picture or its file cannot be read."""
    if source is None:
        return None
    try:
        image = source if isinstance(source, Image.Image) else Image.open(source)
        image = image.convert("RGBA")
    except OSError:  # a deleted preview must not cost the whole report
        return None
    image.thumbnail((side, side), Image.Resampling.LANCZOS)
    on_white, file = Image.new("RGB", image.size, "white"), io.BytesIO()
    on_white.paste(image, mask=image)
    on_white.save(file, "JPEG", quality=80)
    return data_url(file.getvalue(), "jpeg")


def evenly(pictures: Sequence[Picture], most: int) -> list[Picture]:
    """Returns a sample from all over the list, since its start may be all of one site or class."""
    places = np.linspace(0, len(pictures) - 1, min(most, len(pictures)))
    return [pictures[round(at)] for at in places]
