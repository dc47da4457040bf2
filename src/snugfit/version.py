"""The version of snugfit, whichever of its two distributions has installed it."""

from importlib import metadata


def version() -> str:
    try:
        return metadata.version("snugfit")
    except metadata.PackageNotFoundError:
        return metadata.version("snugfit-embedded")
