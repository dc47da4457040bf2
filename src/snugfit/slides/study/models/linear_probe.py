"""Fits a model's head to pooled features, before any step of training."""

import torch
import torch.nn.functional as F
from torch import Tensor

from snugfit.slides.study.models.classifier import Classifier
from snugfit.slides.study.models.standardisation import centre_and_spread


def penalty(model: Classifier, samples: int) -> float:
    """Returns the factor of the head's squared weights, beside the mean loss of the samples."""
    return model.head.in_features / (model.task.targets[0].PRIOR * samples)


def fit_head(model: Classifier, features: Tensor, weighted: Tensor) -> None:
    """Fits the head on standardised features, with a ridge penalty. A random head would pass the
    encoder noise for longer than a small cohort lasts."""
    centre, spread = centre_and_spread(features.double(), 0)
    rows, task = (features - centre) / spread, model.task
    shapes = model.head.weight.shape, task.scores, task.offsets
    weight, bias, offsets = (rows.new_zeros(shape, requires_grad=True) for shape in shapes)
    solver = torch.optim.LBFGS([weight, bias, offsets], max_iter=200, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        solver.zero_grad()
        outputs = torch.cat([F.linear(rows, weight, bias), offsets.expand(len(rows), -1)], 1)
        total = task.loss(outputs, weighted) + weight.square().sum() * penalty(model, len(rows))
        total.backward()
        return total.detach()

    solver.step(loss)
    found = {"centre": centre, "spread": spread, "head.weight": weight, "head.bias": bias}
    model.load_state_dict(found | {"offsets": offsets}, strict=False)
