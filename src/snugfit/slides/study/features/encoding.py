"""Runs an encoder on the patches of slides, which are decoded meanwhile."""

from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from math import prod

import torch
from torch import Tensor

from snugfit.errors import InputError
from snugfit.runner import Runner
from snugfit.slides.slide import Slide
from snugfit.slides.study.mapping import in_threads
from snugfit.slides.study.models.patches import Patches, PatchFeatures

_PIXELS_ON_A_CPU, _PIXELS = 8 * 224**2, 64 * 224**2  # of a batch; more leave a CPU's caches
_AHEAD = 4  # batches


def encode(
    runner: Runner, slides: Iterable[Slide], size: Sequence[int]
) -> Generator[PatchFeatures]:
    """Yields the features of each slide, from a Runner of a `PatchEncoder`.

    A batch has patches of one slide only, so its features do not depend on where a run was resumed.
    """
    is_on_a_cpu = next(runner.model.parameters()).device.type == "cpu"
    count = max(1, (_PIXELS_ON_A_CPU if is_on_a_cpu else _PIXELS) // prod(size))

    def batches() -> Generator[tuple[Slide, Patches, int]]:
        for slide in slides:
            patches = Patches(slide.closed(), *size)
            yield from ((slide, patches, start) for start in range(0, patches.shape[0], count))

    def read(batch: tuple[Slide, Patches, int]) -> tuple[Slide, Patches, int, Tensor]:
        _, patches, start = batch
        box = slice(start, start + count), *(slice(0, side) for side in patches.shape[1:])
        return *batch, patches.read(box)

    parts = []
    with closing(in_threads(read, batches(), _AHEAD)) as decoded:
        for slide, patches, start, pixels in decoded:
            parts.append(runner.predict(pixels)[0].output)
            if start + count >= patches.shape[0]:
                features, parts = torch.cat(parts), []
                if not features.isfinite().all():
                    raise InputError(f"{slide.header.path}: its features are not finite numbers")
                yield patches.with_features(features)
