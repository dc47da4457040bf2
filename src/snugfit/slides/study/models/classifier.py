"""An encoder, pooling over the tissue, and a linear head."""

from math import ceil
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from snugfit.slides.slide import Slide
from snugfit.slides.study.models.encoders import patch_size, with_head
from snugfit.slides.study.models.patches import Patches
from snugfit.slides.study.settings import RunSettings

_STRIDE = 32  # of most encoders; the coverage is resized for others
_ATTENTION_WIDTH = 128
_PRIOR = 10.0  # the variance of a logit, before any slide has been seen


class Attention(nn.Module):
    """Gated attention pooling (Ilse et al., 2018). It starts even, so that it pools as an average
    does."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.content, self.gate = (nn.Conv2d(width, _ATTENTION_WIDTH, 1) for _ in range(2))
        self.score = nn.Conv2d(_ATTENTION_WIDTH, 1, 1, bias=False)
        nn.init.zeros_(self.score.weight)

    def forward(self, features: Tensor, tissue: Tensor) -> Tensor:
        scores: Tensor = self.score(self.content(features).tanh() * self.gate(features).sigmoid())
        return (scores.to(tissue.dtype) + tissue.log()).flatten().softmax(0).view_as(tissue)


class Classifier(nn.Module):
    mean: Tensor
    std: Tensor
    centre: Tensor
    spread: Tensor

    def __init__(self, encoder: Any, classes: int, settings: RunSettings) -> None:
        super().__init__()
        self.encoder, self._settings, self.patch = encoder, settings, patch_size(encoder)
        width = getattr(encoder, "head_hidden_size", None) or encoder.num_features
        self.head = nn.Linear(width, classes)
        mapped = width if self.patch else encoder.num_features
        self.attention = Attention(mapped) if settings.pool == "attention" else None
        for name in "mean", "std":
            self.register_buffer(name, torch.tensor(encoder.pretrained_cfg[name]).view(1, -1, 1, 1))
        self.register_buffer("centre", torch.zeros(width))
        self.register_buffer("spread", torch.ones(width))
        self.to(memory_format=torch.channels_last).train()

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for module in self.modules():
            if self._settings.norm == "frozen" and getattr(module, "track_running_stats", False):
                module.eval()
        return self

    def inputs(self, slide: Slide) -> dict[str, Any]:
        """Returns the arguments of `forward`. A small slide starts to decode."""
        source: Slide | Patches = Patches(slide, *self.patch) if self.patch else slide
        if isinstance(source, Patches):
            tissue = source.coverage[source.coverage > 0][:, None]
        else:
            tissue = slide.coverage(ceil(slide.shape[3] / _STRIDE), ceil(slide.shape[2] / _STRIDE))
        source.prefetch()
        return {"pixels": source, "tissue": torch.from_numpy(tissue)[None, None]}

    def forward(self, pixels: Tensor, tissue: Tensor, want: str = "logits") -> Tensor:
        """Returns a slide's logits. `want` may also be the pooled "features", or a "map" of logits
        and then weights."""
        pixels = (pixels - self.mean) / self.std
        if self.patch:
            features = self.encoder(pixels)[None, :, None].permute(0, 3, 1, 2)
        else:
            features = self.encoder.forward_features(pixels)
        if tissue.shape[2:] != features.shape[2:]:
            tissue = F.adaptive_avg_pool2d(tissue, features.shape[2:])
        weights = self.attention(features, tissue) if self.attention else tissue / tissue.sum()
        if want == "map":
            logits = self._logits(self._vectors(features.flatten(2)[0].T))
            return torch.cat([logits.T.reshape(-1, *weights.shape[2:]), weights[0]])
        # Gradients are then zero outside the mask, where backward tiles are skipped.
        if self._settings.pool == "max":
            pooled = F.adaptive_max_pool2d(features.masked_fill(tissue == 0, -torch.inf), 1)
        else:
            pooled = (features * weights).sum((2, 3))
        vectors = self._vectors(pooled.flatten(1))
        return vectors if want == "features" else self._logits(vectors)

    def _vectors(self, rows: Tensor) -> Tensor:
        """Returns pooled features as the classifier takes them. Some encoders have layers between
        their pooling and their classifier."""
        if not self.patch:
            rows = self.encoder.forward_head(rows[:, :, None, None], pre_logits=True)
        return rows.to(self.centre.dtype)

    def _logits(self, vectors: Tensor) -> Tensor:
        with torch.autocast(vectors.device.type, enabled=False):  # slides differ in the last bits
            return self.head((vectors - self.centre) / self.spread)  # type: ignore[no-any-return]

    def fit_head(self, features: Tensor, labels: Tensor, class_weights: Tensor) -> None:
        """Fits the head by logistic regression on standardised features. A random head would pass
        the encoder noise for longer than a small cohort lasts."""
        variance, centre = torch.var_mean(features.double(), 0, correction=0)
        # A feature that is dead in these slides must not be magnified in others.
        spread = (variance + 0.01 * variance.mean() + 1e-12).sqrt()
        rows = (features - centre) / spread
        weight = rows.new_zeros(self.head.weight.shape, requires_grad=True)
        bias = rows.new_zeros(len(weight), requires_grad=True)
        solver = torch.optim.LBFGS([weight, bias], max_iter=200, line_search_fn="strong_wolfe")

        def loss() -> Tensor:
            solver.zero_grad()
            misfit = F.cross_entropy(F.linear(rows, weight, bias), labels, class_weights.double())
            total = misfit + weight.square().sum() * rows.shape[1] / (_PRIOR * len(rows))
            total.backward()
            return total.detach()

        solver.step(loss)
        found = {"centre": centre, "spread": spread, "head.weight": weight, "head.bias": bias}
        self.load_state_dict(found, strict=False)

    def for_timm(self) -> dict[str, Tensor]:
        """Returns a state for timm's own model, with the standardisation folded into its
        classifier."""
        weight = self.head.weight.detach().double() / self.spread
        bias = self.head.bias.detach() - weight @ self.centre.double()
        return with_head(self._settings.model, self.encoder, weight.float(), bias.float())
