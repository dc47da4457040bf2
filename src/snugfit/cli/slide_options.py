"""The options that several commands of `snugfit slides` share."""

from typing import Any

from snugfit.cli.values import positive, whole

_PRECISIONS = {"fp32": "float32", "32": "float32", "bf16": "bfloat16"}


def add_reading(parser: Any) -> None:
    group = parser.add_argument_group("files")
    meaning = "the microns per pixel of files that do not say"
    group.add_argument("--slide-mpp", type=positive, metavar="X", help=meaning)
    meaning = "the microns per pixel of all files, whatever they say"
    group.add_argument("--override-mpp", type=positive, metavar="X", help=meaning)
    add_samples(group)


def add_samples(parser: Any) -> None:
    meaning = "the bit depth of 16-bit files that do not say, such as 12"
    parser.add_argument("--bits", type=whole(8, 16), metavar="N", help=meaning)
    meaning = "of fluorescence, by name or by number from 1, such as DAPI,CD8; or all"
    parser.add_argument("--channels", type=listed, metavar="LIST", help=meaning)


def add_scene(parser: Any) -> None:
    meaning = "which one to read, from 1, of a file that has several"
    parser.add_argument("--scene", type=whole(1), metavar="N", help=meaning)


def add_timeout(parser: Any) -> None:
    meaning = "under torchrun, how long to wait for a rank that does not answer (default: 1800)"
    parser.add_argument("--timeout", type=positive, metavar="SECONDS", help=meaning)


def add_precision(parser: Any) -> None:
    choices = ["float32", "bfloat16"]
    parser.add_argument("--precision", type=_precision, choices=choices, help="default: float32")


def add_augment(parser: Any) -> None:
    meaning = "of flip,turn,rotate,shift,colour,stain, or none (default: all but rotate)"
    parser.add_argument("--augment", type=_kinds, metavar="LIST", help=meaning)


def listed(text: str) -> tuple[str, ...]:
    return tuple(word.strip() for word in text.split(","))


def _precision(text: str) -> str:
    return _PRECISIONS.get(text.lower(), text.lower())


def _kinds(text: str) -> tuple[str, ...]:
    words = text.lower().replace("color", "colour").replace(",", " ").split()
    return () if words == ["none"] else tuple(words)
