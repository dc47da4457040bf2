"""Meta tensors that remember how they were made.

transformers renames, splits and fuses weights as it loads and saves them, and wants them all at
hand for that. Its own code runs on these instead, and each result is computed when it is needed.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from snugfit.checkpoint.reading import read_whole
from snugfit.checkpoint.streaming import Stored, chunks
from snugfit.errors import UnsupportedError

Source = Stored | Tensor


@dataclass(eq=False)
class _Step:
    """A call, whose arguments may be recipes."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def inputs(self) -> list["_Step"]:
        found = _tensors((self.args, [*self.kwargs.values()]))
        return [tensor.step for tensor in found if isinstance(tensor, Recipe)]


class Recipe(Tensor):
    step: _Step
    position: int | None = None  # among the step's results, if it has several
    source: Source | None = None  # if this has just its values, perhaps in another dtype

    @classmethod
    def of(cls, source: Source) -> "Recipe":
        recipe = torch.empty(source.shape, dtype=source.dtype, device="meta").as_subclass(cls)
        recipe.step, recipe.source = _Step(_whole, (source,), {}), source
        return recipe

    def stored(self) -> Iterator[Stored]:
        """Yields the tensors in files that it is made of."""
        waiting = [self.step]
        while waiting:
            waiting += (step := waiting.pop()).inputs()
            yield from (item for item in step.args if isinstance(item, Stored))

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name == "__setitem__" or "out" in kwargs or _is_in_place(name):
            raise _refusal(name)
        result = super().__torch_function__(func, types, args, kwargs)
        made = [t for t in _tensors(result) if isinstance(t, cls) and not hasattr(t, "step")]
        if not made:
            return result
        if name in ("to", "detach", "contiguous", "clone") or _is_ellipsis(name, args):
            result.step = _Step(Tensor.to, (args[0], result.dtype), {})
            source = args[0].source
            if source is not None and args[0].dtype in (source.dtype, result.dtype):
                result.source = source
            return result
        if any(t.is_meta for t in _tensors((args, [*kwargs.values()])) if not isinstance(t, cls)):
            raise _refusal(name)
        step = _Step(func, args, kwargs)
        for position, recipe in enumerate(made):
            recipe.step, recipe.position = step, None if recipe is result else position
        return result


class Evaluation:
    """Computes each of `recipes` once. A step's result is kept just until its last use."""

    def __init__(self, recipes: Iterable[Recipe]) -> None:
        self._uses: Counter[_Step] = Counter()
        self._results: dict[_Step, Any] = {}
        waiting = [recipe.step for recipe in recipes]
        while waiting:
            self._uses[step := waiting.pop()] += 1
            if self._uses[step] == 1:
                waiting += step.inputs()

    def pieces(self, recipe: Tensor) -> Iterator[Tensor]:
        assert isinstance(recipe, Recipe)
        is_plain = isinstance(recipe.source, Tensor) and recipe.source.dtype == recipe.dtype
        return chunks(recipe.source if is_plain else self.value(recipe))  # type: ignore[arg-type]

    def value(self, item: Any) -> Any:
        if type(item) in (list, tuple):
            return type(item)(map(self.value, item))
        if not isinstance(item, Recipe):
            return item
        step = item.step
        if step not in self._results:
            kwargs = {name: self.value(argument) for name, argument in step.kwargs.items()}
            self._results[step] = step.function(*self.value(step.args), **kwargs)
        self._uses[step] -= 1
        result = self._results[step] if self._uses[step] else self._results.pop(step)
        return result if item.position is None else result[item.position]


def _whole(source: Source) -> Tensor:
    if not isinstance(source, Tensor):
        return read_whole(source)
    flat, end = torch.empty(source.nbytes, dtype=torch.uint8, device="cpu"), 0
    for piece in chunks(source):
        flat[end : (end := end + len(piece))] = piece
    return flat.view(source.dtype).view(source.shape)


def _tensors(item: Any) -> Iterator[Tensor]:
    if isinstance(item, Tensor):
        yield item
    elif type(item) in (list, tuple):
        for member in item:
            yield from _tensors(member)


def _is_in_place(name: str) -> bool:
    return name.endswith("_") and not name.endswith("__") and name != "requires_grad_"


def _is_ellipsis(name: str, args: tuple[Any, ...]) -> bool:
    return name == "__getitem__" and args[1] is Ellipsis


def _refusal(name: str) -> UnsupportedError:
    return UnsupportedError(
        f"transformers converts this model's weights with {name}, which snugfit cannot do a tensor "
        "at a time. Use transformers' own from_pretrained, and then snugfit.fit."
    )
