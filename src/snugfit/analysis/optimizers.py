"""What an optimizer would add to a step that is only planned."""

from difflib import get_close_matches

import torch
from torch.optim import Optimizer

from snugfit.analysis.dry_run import Job
from snugfit.analysis.models.failures import library
from snugfit.engine.footprint import Update, update_of
from snugfit.engine.optimizer_state import state_of
from snugfit.errors import InputError
from snugfit.runtime.machine import Machine

_KINDS = {
    name.lower(): kind
    for name, kind in vars(torch.optim).items()
    if isinstance(kind, type) and issubclass(kind, Optimizer) and name not in ("Optimizer", "LBFGS")
}
_SETTINGS = {"momentum": ("sgd", {"momentum": 0.9})}
_OF_BITSANDBYTES = {name.lower(): name for name in ("Adam8bit", "AdamW8bit", "Lion8bit")}


def choose(optimizer: Optimizer | str | None) -> Optimizer | None:
    if not isinstance(optimizer, Optimizer | str | None):
        kind = type(optimizer).__name__
        raise TypeError(f"optimizer must be a torch.optim.Optimizer or a name, not {kind}")
    return _named(optimizer) if isinstance(optimizer, str) else optimizer


def update_for(optimizer: Optimizer, job: Job, machine: Machine) -> Update:
    """Estimates an update. An optimizer with none of the weights stands for one with all."""
    own, updates = set(job.model.parameters()), []
    groups = optimizer.param_groups
    if all(own.isdisjoint(group["params"]) for group in groups):
        groups = [{**groups[0], "params": own}]
    for group in groups:
        weights = [weight for weight in own.intersection(group["params"]) if weight.requires_grad]
        sizes = [weight.numel() * (job.dtype or weight.dtype).itemsize for weight in weights]
        itemsize = (job.dtype or weights[0].dtype).itemsize if weights else 1
        kept, is_cpu = state_of(optimizer, group, machine.backend), machine.backend.shares_ram
        update = update_of(group, kept, sizes, not is_cpu, itemsize)
        updates.append(update._replace(state=sum(kept.nbytes(it, job.dtype) for it in weights)))
    state, workspace, traffic = zip(*updates, strict=True)
    return Update(sum(state), max(workspace), sum(traffic))


def _named(name: str) -> Optimizer | None:
    word = name.strip().lower().removeprefix("torch.optim.")
    if word == "none":
        return None
    if kind_name := _OF_BITSANDBYTES.get(word.replace("_", "")):
        optim = library("bitsandbytes", f"optimizer {word}").optim
        return getattr(optim, kind_name)([_any_weight()])  # type: ignore[no-any-return]
    word, settings = _SETTINGS.get(word, (word, {}))
    if word not in _KINDS:
        names = sorted(["none", *_KINDS, *_SETTINGS, *_OF_BITSANDBYTES])
        guess = "".join(f" (did you mean {near}?)" for near in get_close_matches(word, names, 1))
        raise InputError(f"optimizer {name[:40]!r} is unknown{guess}; expected {', '.join(names)}")
    kind: type = _KINDS[word]
    return kind([_any_weight()], **settings)  # type: ignore[no-any-return]


def _any_weight() -> torch.Tensor:
    return torch.zeros(3, 5, device="cpu", requires_grad=True)
