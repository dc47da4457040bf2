"""The smallest model of each of timm's families, in an eighth of its activations.

Usage: python -m benchmarks.families [MODEL ...]

A model holds if its first step gives no `BudgetWarning`, and its gradients are plain PyTorch's: bit
for bit, or if it was tiled, within 1e-4. Another order of sums can push an activation across a
kink, so a tiled model that differs by more runs again in float64, and must be within 1e-9 there.
"""

import copy
import sys
import warnings
from collections import Counter

import timm
import torch
from torch import Tensor, nn

import snugfit

PIXELS = 2 * 224 * 224  # in a batch


def _side(name: str) -> int:
    config = timm.models.get_pretrained_cfg(name)
    return config.input_size[-1] if config else 224


def smallest(family: str) -> str:
    """Guesses from the names, since building every model would take long."""
    names = timm.list_models(module=family)
    names = [name for name in names if _side(name) <= 512] or names
    words = "atto", "femto", "pico", "nano", "xxs", "tiny", "_xs", "_t", "small", "_s", "b0", "050"
    ranked = (name for word in words for name in sorted(names, key=len) if word in name)
    return next(ranked, min(names, key=len))


def gradients(model: nn.Module, images: Tensor) -> Tensor:
    torch.manual_seed(0)
    output = model(images)
    (output[0] if isinstance(output, tuple | list) else output).square().mean().backward()
    return torch.cat([it.grad.flatten() for it in model.parameters() if it.grad is not None])


def outcome(name: str, dtype: torch.dtype = torch.float32) -> tuple[str, str]:
    torch.manual_seed(0)
    is_double = dtype is torch.float64  # then a larger batch in less room, so that it is tiled
    plain = timm.create_model(name, num_classes=10).to(dtype)
    shape = plain.pretrained_cfg["input_size"]
    images, model = (
        torch.randn(max(2, PIXELS // (shape[1] * shape[2])) * (1 + 2 * is_double), *shape).to(
            dtype
        ),
        copy.deepcopy(plain),
    )
    standing = 2 * sum(it.nbytes for it in plain.parameters()) + images.nbytes
    peak = snugfit.plan(model, images, budget="1TiB").plain_peak
    want, size = (
        gradients(copy.deepcopy(plain), images),
        standing + (peak - standing) // (20 if is_double else 8),
    )
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", snugfit.BudgetWarning)
            got = gradients(snugfit.fit(model, size), images)
        report = snugfit.report(model)
    except snugfit.BudgetError as error:
        return "refused", f"{error.needed / size:.2f} times its budget would do"
    finally:
        snugfit.release(model)
    said = f"{report.measured_peak / size:.3f} of its budget, {report.tiles} tiles"
    if any(issubclass(it.category, snugfit.BudgetWarning) for it in caught):
        return "over", said
    error = 0 if torch.equal(got, want) else (got - want).norm() / want.norm()
    said += f", off by {error:.0e}" * bool(error)
    if not error or (report.tiles > 1 and error <= (1e-9 if is_double else 1e-4)):
        return "holds", said
    if is_double or report.tiles == 1:
        return "different", said
    kind, in_double = outcome(name, torch.float64)
    return kind, f"{said}; in float64, {in_double}"


if __name__ == "__main__":
    counts: Counter[str] = Counter()
    families = [family for family in sorted(timm.list_modules()) if timm.list_models(module=family)]
    for name in sys.argv[1:] or map(smallest, families):
        kind, said = outcome(name)
        counts[kind] += 1
        print(f"{name:36} {kind:10} {said}", flush=True)
    print(dict(counts))
