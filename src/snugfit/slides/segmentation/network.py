"""A convolutional encoder of timm's, under the decoder of a feature pyramid network."""

from collections.abc import Iterable, Sequence
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from snugfit.errors import InputError
from snugfit.slides.segmentation.label_image import IGNORED
from snugfit.slides.study.models.standardisation import centre_and_spread

_WIDTH = 64
_FINEST = 4  # the stride that classes are decided at; the scores are interpolated from there
_WINDOWS = 7, 15  # positions of the coarsest map, that its features are averaged over
_PROBE = 64


class _Lateral(nn.Module):
    """Standardises an encoder's map, and narrows it. The decoder then learns in far fewer steps."""

    centre: Tensor
    spread: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.narrow = nn.Conv2d(width, _WIDTH, 1)
        self.register_buffer("centre", torch.zeros(width, 1, 1))
        self.register_buffer("spread", torch.ones(width, 1, 1))

    def forward(self, features: Tensor) -> Tensor:
        return self.narrow((features - self.centre) / self.spread)  # type: ignore[no-any-return]


class _Context(nn.Module):
    """Adds what surrounds each position: pyramid pooling, in windows that move with it."""

    def __init__(self) -> None:
        super().__init__()
        self.mix = nn.Conv2d(_WIDTH * (1 + len(_WINDOWS)), _WIDTH, 1)

    def forward(self, features: Tensor) -> Tensor:
        parts = [features]
        for side in _WINDOWS:
            down = F.avg_pool2d(features, (side, 1), 1, (side // 2, 0), count_include_pad=False)
            parts.append(F.avg_pool2d(down, (1, side), 1, (0, side // 2), count_include_pad=False))
        return F.relu(self.mix(torch.cat(parts, 1)))


class Segmenter(nn.Module):
    """The sides of its input are multiples of `stride`, so that all of its maps line up.

    The decoder looks only at a window round each pixel, and BatchNorm is frozen. So a region
    trains as that part of a whole slide would, and the size of a slide changes nothing.
    """

    mean: Tensor
    std: Tensor
    class_weights: Tensor

    def __init__(
        self, encoder: Any, mean: Sequence[float], std: Sequence[float], classes: int, stride: int
    ) -> None:
        super().__init__()
        self.encoder, self.stride = encoder, stride
        self._stages, widths, self._strides = zip(*_stages(encoder, len(mean), stride), strict=True)
        encoder.prune_intermediate_layers(list(self._stages), prune_norm=True)
        self.lateral = nn.ModuleList(map(_Lateral, widths))
        self.merge = nn.ModuleList(nn.Conv2d(_WIDTH, _WIDTH, 3, padding=1) for _ in widths)
        self.context = _Context()
        self.head = nn.Conv2d(_WIDTH, classes, 1)
        for name, values in ("mean", mean), ("std", std):
            self.register_buffer(name, torch.tensor(values).view(1, -1, 1, 1))
        self.register_buffer("class_weights", torch.ones(classes))
        self.to(memory_format=torch.channels_last).train()

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.encoder.eval()
        return self

    def forward(self, pixels: Tensor, labels: Tensor | None = None) -> Tensor:
        """Returns the class of each pixel, 1 x height x width.

        With `labels`, it returns one row: the loss and, in evaluation, the two counts of
        `_overlaps`. A Runner keeps every output that its metrics need, so they have to be small.
        """
        scores = self.scores(pixels)
        if labels is None:
            return scores.argmax(1).byte()
        loss = F.cross_entropy(
            scores, labels.long(), self.class_weights, ignore_index=IGNORED, reduction="sum"
        )
        counts = () if self.training else _overlaps(scores, labels)
        return torch.cat([part.double().view(1, -1) for part in (loss, *counts)], 1)

    @torch.no_grad()
    def balance(self, areas: Sequence[int]) -> None:
        """Weighs each class by the inverse square root of its area, and starts at the priors.

        Inverse areas would let a rare class spread far beyond its edges. With no priors, the first
        steps would turn every feature into evidence for the commonest class.
        """
        shares = torch.tensor(areas, dtype=torch.float64) / sum(areas)
        self.class_weights.copy_(torch.where(shares > 0, shares.rsqrt(), 0) / shares.sqrt().sum())
        assert self.head.bias is not None
        self.head.bias.copy_((shares * self.class_weights).clamp(1e-4).log())

    @torch.no_grad()
    def standardise(self, samples: Iterable[Tensor]) -> None:
        """Measures the encoder's features on small pieces of the training slides."""
        each = [[it[0].flatten(1) for it in self._maps(pixels)] for pixels in samples]
        for lateral, parts in zip(self.lateral, zip(*each, strict=True), strict=True):
            centre, spread = centre_and_spread(torch.cat(parts, 1)[..., None, None], 1)
            lateral.load_state_dict({"centre": centre, "spread": spread}, strict=False)

    def _maps(self, pixels: Tensor) -> list[Tensor]:
        options = {"indices": list(self._stages), "stop_early": True, "intermediates_only": True}
        return self.encoder.forward_intermediates((pixels - self.mean) / self.std, **options)  # type: ignore[no-any-return]

    def scores(self, pixels: Tensor) -> Tensor:
        maps = self._maps(pixels)
        above = self.context(self.merge[-1](self.lateral[-1](maps.pop())).relu())
        for at in reversed(range(len(maps))):
            merged = self.lateral[at](maps.pop()) + F.interpolate(above, scale_factor=2.0)
            above = self.merge[at](merged).relu()
        coarse = self.head(above).to(self.mean.dtype)
        return F.interpolate(coarse, scale_factor=float(self._strides[0]), mode="bilinear")


def mean_dice(rows: Tensor) -> float:
    """Returns the mean Dice of the classes that occur, from a `Segmenter`'s evaluations."""
    both, total = rows[:, 1:].sum(0).chunk(2)
    return float((2 * both / total)[total > 0].mean().nan_to_num(1))


def _overlaps(scores: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Returns for each class but the background the pixels that are both annotated and predicted,
    and the sum of the two areas."""
    classes = torch.arange(1, scores.shape[1], device=scores.device).view(-1, 1, 1)
    annotated, predicted = labels == classes, (scores.argmax(1) == classes) & (labels != IGNORED)
    return (annotated & predicted).sum((1, 2)), annotated.sum((1, 2)) + predicted.sum((1, 2))


def _stages(encoder: Any, channels: int, stride: int) -> list[tuple[int, int, int]]:
    """Returns the index, width and stride of the encoder's last map at each stride."""
    with torch.no_grad():
        probe = torch.zeros(1, channels, _PROBE, _PROBE)
        maps = encoder.eval().forward_intermediates(probe, intermediates_only=True)
    found = {_PROBE / it.shape[3]: (at, it.shape[1]) for at, it in enumerate(maps)}
    wanted = [2**power for power in range(_FINEST.bit_length() - 1, stride.bit_length())]
    if not found.keys() >= {*wanted}:
        raise InputError(
            f"the encoder has maps at the strides {', '.join(f'{it:g}' for it in found)}, and "
            f"--stride {stride} needs {', '.join(map(str, wanted))}. Choose another --model."
        )
    return [(*found[it], it) for it in wanted]
