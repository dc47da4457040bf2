"""The statistics that standardise an encoder's features."""

import torch
from torch import Tensor


def centre_and_spread(features: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """Returns each feature's mean and standard deviation over `dim`. The latter has a floor, so
    that a feature which is dead in these slides is not magnified in others."""
    variance, centre = torch.var_mean(features, dim, correction=0)
    return centre, (variance + 0.01 * variance.mean() + 1e-12).sqrt()
