"""Shows a Keras optimizer to `fit` as a torch one, and keeps its temporaries small."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch.optim import Optimizer

from snugfit.integrations.steps import Function, Override

_TEMPORARIES = 6  # of a weight's size, in the most wasteful update
# With each of these, Keras makes a copy of all gradients.
_COPYING = (
    *("clipnorm", "global_clipnorm", "clipvalue"),
    *("loss_scale_factor", "gradient_accumulation_steps"),
)


class KerasOptimizer(Optimizer):
    def __init__(self, model: Any) -> None:
        self._outer = outer = model.optimizer
        self._inner = inner = getattr(outer, "inner_optimizer", outer)  # under a loss scale
        weights = [weight.value for weight in model.trainable_weights]
        variables = [variable.value for variable in outer.variables]
        states = sum(v.nbytes for v in variables if v.dim()) / max(
            1, sum(w.nbytes for w in weights)
        )
        copies = (outer is not inner) + sum(getattr(inner, name) is not None for name in _COPYING)
        group = {"states": round(states), "snugfit_temporaries": (copies, _TEMPORARIES)}
        super().__init__([{"params": weights, **group}], {})
        # Keras makes all state at once, and does not say which weight it belongs to.
        for weight in weights:
            self.state[weight]["variables"], variables = variables, []

    def step(self, *, update: Callable[[], Any] | None = None) -> Any:  # type: ignore[override]
        """Runs `update`, in a method that `fit` watches. With no `update`, `fit` is trying a twin
        to count its state."""
        if update:
            return update()
        for group in self.param_groups:
            for weight in group["params"]:
                self.state[weight] = dict.fromkeys(range(group["states"]), weight)
        return None

    def overrides(self) -> list[Override]:
        found = [Override(self._outer, "apply", self._apply)]
        if hasattr(self._inner, "_parallel_update_step"):  # or it goes weight by weight already
            found.append(Override(self._inner, "_parallel_update_step", self._piecewise))
        return found

    def _apply(self, apply: Function, /, *args: Any, **kwargs: Any) -> Any:
        return self.step(update=partial(apply, *args, **kwargs))

    def _piecewise(self, update: Function, gradients: Any, weights: Any, rate: Any) -> None:
        """Updates a few weights at a time, where Keras would make temporaries for them all."""
        product = getattr(self._inner, "_u_product", None)  # Nadam advances it in each call
        before = None if product is None else product.value.clone()
        for piece in _pieces([gradient.numel() for gradient in gradients]):
            if product is not None:
                product.assign(before)
            update(gradients[piece], weights[piece], rate)


def _pieces(sizes: list[int]) -> Iterator[slice]:
    """Yields runs of weights that are together no larger than the largest."""
    start, total, most = 0, 0, max(sizes)
    for index, size in enumerate(sizes):
        if total + size > most:
            yield slice(start, index)
            start, total = index, 0
        total += size
    yield slice(start, None)
