"""An encoder, pooling over the tissue of one slide or of several, and a linear head."""

from collections.abc import Mapping, Sequence
from math import ceil
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from snugfit.errors import InputError
from snugfit.slides.slide import Slide
from snugfit.slides.study.models import timm_encoders
from snugfit.slides.study.models.bags import sharing_one_cache
from snugfit.slides.study.models.encoders import Encoder, embed
from snugfit.slides.study.models.lora import merged
from snugfit.slides.study.models.patches import Patches, PatchFeatures
from snugfit.slides.study.settings import RunSettings
from snugfit.slides.study.tasks.task import Task

_STRIDE = 32  # of most encoders; the coverage is resized for others
_ATTENTION_WIDTH = 128


class Attention(nn.Module):
    """Gated attention (Ilse et al., 2018). It starts even, so that it pools as an average does."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.content, self.gate = (nn.Conv2d(width, _ATTENTION_WIDTH, 1) for _ in range(2))
        self.score = nn.Conv2d(_ATTENTION_WIDTH, 1, 1, bias=False)
        nn.init.zeros_(self.score.weight)

    def forward(self, features: Tensor, tissue: Tensor) -> Tensor:
        """Returns the logarithm of each position's weight, up to a constant."""
        scores: Tensor = self.score(self.content(features).tanh() * self.gate(features).sigmoid())
        return scores.to(tissue.dtype) + tissue.log()


class Pooled(NamedTuple):
    """All that a bag needs of one slide, so that its features need not outlast its turn."""

    features: Tensor  # 1 x width
    log_weight: Tensor  # of all its positions together


class PatchEncoder(nn.Module):
    """Turns patches into vectors."""

    mean: Tensor
    std: Tensor

    def __init__(self, encoder: Encoder | None) -> None:
        super().__init__()
        self.encoder: Any = encoder and encoder.module
        self.architecture = encoder.architecture if encoder else None
        for name in ("mean", "std") if encoder else ():
            values = getattr(self.architecture, name)
            self.register_buffer(name, torch.tensor(values).view(1, -1, 1, 1))
        self.to(memory_format=torch.channels_last)

    def forward(self, pixels: Tensor) -> Tensor:
        return self._embedded(pixels)

    def _embedded(self, pixels: Tensor) -> Tensor:
        assert self.architecture
        found = embed(self.encoder, self.architecture, (pixels - self.mean) / self.std)
        return found.to(self.mean.dtype)


class Classifier(PatchEncoder):
    """The model of a run. With no encoder, it takes only features, of `width`."""

    centre: Tensor
    spread: Tensor

    def __init__(
        self, encoder: Encoder | None, task: Task, settings: RunSettings, width: int = 0
    ) -> None:
        super().__init__(encoder)
        self.task, self._settings = task, settings
        self.mpp: float | None = None  # that it reads slides at; set for a model that is loaded
        self.patch = encoder.architecture.patch if encoder else None
        self._is_whole = bool(encoder) and not self.patch
        width = encoder.architecture.width if encoder else width
        self.head = nn.Linear(width, task.scores)
        self.offsets = nn.Parameter(torch.zeros(task.offsets)) if task.offsets else None
        mapped = self.encoder.num_features if self._is_whole else width
        self.attention = Attention(mapped) if settings.pool == "attention" else None
        self.register_buffer("centre", torch.zeros(width))
        self.register_buffer("spread", torch.ones(width))
        self.to(memory_format=torch.channels_last).train()

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for module in self.modules():
            if self._settings.norm == "frozen" and getattr(module, "track_running_stats", False):
                module.eval()
        return self

    def inputs(self, *slides: Slide | PatchFeatures) -> dict[str, Any]:
        """Returns the arguments of `forward`, for slides that pool into one prediction. A small
        slide on its own starts to decode."""
        sources, tissues = zip(*map(self._input, slides), strict=True)
        if isinstance(slides[0], Slide) and len(slides) > 1:
            sources = tuple(sharing_one_cache(sources))
        elif isinstance(slides[0], Slide):
            sources[0].prefetch()
        found = {"pixels": sources[0], "tissue": tissues[0]}
        for at in range(1, len(slides)):  # a region source has to be an argument by itself
            found |= {f"pixels_{at}": sources[at], f"tissue_{at}": tissues[at]}
        return found

    def _input(self, slide: Slide | PatchFeatures) -> tuple[Any, Tensor]:
        if isinstance(slide, PatchFeatures):
            source, tissue = slide.features, slide.coverage[:, None]
        elif self.patch:
            source = Patches(slide, *self.patch)
            tissue = source.coverage[:, None]
        else:
            grid = ceil(slide.shape[3] / _STRIDE), ceil(slide.shape[2] / _STRIDE)
            source, tissue = slide, slide.coverage(*grid)
        return source, torch.from_numpy(tissue)[None, None]

    def forward(
        self, pixels: Tensor, tissue: Tensor | None = None, want: str = "outputs", **others: Tensor
    ) -> Tensor:
        """Returns one row of outputs for the slides of `inputs` together.

        `want` may also be "each", for a further row for each slide; the pooled "features"; a "map"
        of the first slide's outputs and then its weights; or, with no `tissue`, the features of
        patches.
        """
        if tissue is None:
            return self._embedded(pixels)
        if want == "map":
            return self._map(pixels, tissue)
        rest = list(others.values())
        slides = [
            self._pooled(*pair)
            for pair in [(pixels, tissue), *zip(rest[::2], rest[1::2], strict=True)]
        ]
        rows = [self._bag(slides), *(slide.features for slide in slides if want == "each")]
        vectors = self._vectors(torch.cat(rows) if rows[1:] else rows[0])
        return vectors if want == "features" else self._outputs(vectors)

    def _weighed(self, pixels: Tensor, tissue: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns a map of features, their weights, and the logarithm of what those were divided
        by to sum to 1."""
        if self._is_whole:
            features = self.encoder.forward_features((pixels - self.mean) / self.std)
        else:
            rows = pixels.to(self.centre.dtype) if pixels.dim() == 2 else self._embedded(pixels)
            features = rows[None, :, None].permute(0, 3, 1, 2)
        if tissue.shape[2:] != features.shape[2:]:
            tissue = F.adaptive_avg_pool2d(tissue, features.shape[2:])
        if not self.attention:
            return features, tissue / tissue.sum(), tissue.sum().log()
        logs = self.attention(features, tissue).flatten()
        return features, logs.softmax(0).view_as(tissue), logs.logsumexp(0)

    def _pooled(self, pixels: Tensor, tissue: Tensor) -> Pooled:
        features, weights, log_weight = self._weighed(pixels, tissue)
        # Gradients are then zero outside the mask, where backward tiles are skipped.
        if self._settings.pool == "max":
            pooled = F.adaptive_max_pool2d(features.masked_fill(weights == 0, -torch.inf), 1)
        else:
            pooled = (features * weights).sum((2, 3))
        return Pooled(pooled.flatten(1), log_weight)

    def _bag(self, slides: Sequence[Pooled]) -> Tensor:
        """Returns what pooling the positions of all slides at once would give."""
        if len(slides) == 1:
            return slides[0].features
        rows = torch.cat([slide.features for slide in slides])
        if self._settings.pool == "max":
            return rows.amax(0, keepdim=True)
        shares = torch.stack([slide.log_weight for slide in slides]).softmax(0)
        return (rows * shares[:, None]).sum(0, keepdim=True)

    def _map(self, pixels: Tensor, tissue: Tensor) -> Tensor:
        features, weights, _ = self._weighed(pixels, tissue)
        outputs = self._outputs(self._vectors(features.flatten(2)[0].T))
        return torch.cat([outputs.T.reshape(-1, *weights.shape[2:]), weights[0]])

    def _vectors(self, rows: Tensor) -> Tensor:
        """Returns pooled features as the head takes them. Some encoders have layers between their
        pooling and their classifier."""
        if self._is_whole:
            rows = self.encoder.forward_head(rows[:, :, None, None], pre_logits=True)
        return rows.to(self.centre.dtype)

    def _outputs(self, vectors: Tensor) -> Tensor:
        with torch.autocast(vectors.device.type, enabled=False):  # slides differ in the last bits
            scores: Tensor = self.head((vectors - self.centre) / self.spread)
        if self.offsets is None:
            return scores
        return torch.cat([scores, self.offsets.expand(len(scores), -1)], 1)

    def load_parts(self, state: Mapping[str, Tensor]) -> None:
        """Loads a state that has the head, and the encoder or not."""
        missing = self.load_state_dict(state, strict=False).missing_keys
        has_encoder = "mean" in state
        if lacking := [key for key in missing if has_encoder or not is_of_encoder(key)]:
            raise InputError(f"the run's weights lack {lacking[0]}, so they are of another model")

    def for_timm(self) -> dict[str, Tensor] | None:
        """Returns a state for timm's own model, with the standardisation folded into its
        classifier, and with the weights that timm has no place for. It is None for an encoder that
        is not timm's."""
        if not (self.architecture and self.architecture.library == "timm"):
            return None
        weight = self.head.weight.detach().double() / self.spread
        bias = self.head.bias.detach() - weight @ self.centre.double()
        encoder = merged(self.encoder.state_dict())
        state = timm_encoders.with_head(self.architecture, encoder, weight.float(), bias.float())
        own = self.state_dict().items()
        return state and state | {k: v for k, v in own if k.startswith(("attention.", "offsets"))}


def is_of_encoder(key: str) -> bool:
    """Returns whether a key of a model's state is its encoder's, and not its head's."""
    return key.partition(".")[0] in ("encoder", "mean", "std")
