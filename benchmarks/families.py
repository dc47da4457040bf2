"""The smallest model of each of timm's families, in an eighth of its activations.

Usage: python -m benchmarks.families [FIRST END]     (of the families, in the order of their names)

A model holds if its first step gives no `BudgetWarning`, and its gradients are plain PyTorch's: bit
for bit, or if it was tiled, as close to those in float64 as plain PyTorch's are, within ten times.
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


def smallest(family: str) -> str:
    """Guesses from the names, since building every model would take long."""
    names = timm.list_models(module=family)
    words = "atto", "femto", "pico", "nano", "xxs", "tiny", "_xs", "_t", "small", "_s", "b0", "050"
    ranked = (name for word in words for name in sorted(names, key=len) if word in name)
    return next(ranked, min(names, key=len))


def gradients(model: nn.Module, images: Tensor) -> Tensor:
    torch.manual_seed(0)
    output = model(images)
    (output[0] if isinstance(output, tuple | list) else output).square().mean().backward()
    return torch.cat([it.grad.flatten() for it in model.parameters() if it.grad is not None])


def outcome(name: str) -> tuple[str, str]:
    torch.manual_seed(0)
    plain = timm.create_model(name, num_classes=10)
    shape = plain.pretrained_cfg["input_size"]
    images, model = (
        torch.randn(max(2, PIXELS // (shape[1] * shape[2])), *shape),
        copy.deepcopy(plain),
    )
    standing = 2 * sum(it.nbytes for it in plain.parameters()) + images.nbytes
    peak = snugfit.plan(model, images, budget="1TiB").plain_peak
    want, size = gradients(copy.deepcopy(plain), images), standing + (peak - standing) // 8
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
    if torch.equal(got, want) or (report.tiles > 1 and (got - want).norm() <= 1e-4 * want.norm()):
        return "holds", said
    exact = gradients(plain.double(), images.double())
    is_close = report.tiles > 1 and (got - exact).norm() <= 10 * (want - exact).norm()
    return (
        "holds" if is_close else "different",
        f"{said}, off by {(got - want).norm() / want.norm():.0e}",
    )


if __name__ == "__main__":
    counts: Counter[str] = Counter()
    families = [family for family in sorted(timm.list_modules()) if timm.list_models(module=family)]
    for family in families[slice(*map(int, sys.argv[1:] or [len(families)]))]:
        kind, said = outcome(name := smallest(family))
        counts[kind] += 1
        print(f"{name:36} {kind:10} {said}", flush=True)
    print(dict(counts))
