"""`FILE.pt2`: a program from `torch.export.save`."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import Node

from snugfit.analysis.inputs import Input
from snugfit.analysis.models.archives import weightless_archive
from snugfit.analysis.models.examples import Exemplified
from snugfit.analysis.models.failures import cause
from snugfit.analysis.models.subject import Subject
from snugfit.capture.tensors import tensors_in
from snugfit.capture.weightless import settled
from snugfit.errors import InputError

_ALWAYS_TAKEN = 2  # torch traces with sizes of 2 or more, and then lets 1 through as well


def load_exported(path: Path) -> Subject:
    archive, twins = weightless_archive(path)
    try:
        program = torch.export.load(archive)
        module = _module_of(program)
    except Exception as error:
        raise InputError(
            f"{path} cannot be loaded by torch {torch.__version__}: {cause(error)}"
        ) from error
    _tie(module, twins)
    module.register_forward_pre_hook(_follow_device, with_kwargs=True)
    return Exported(str(path), settled(module), program)


class Exported(Exemplified):
    def __init__(self, name: str, module: nn.Module, program: ExportedProgram) -> None:
        nodes = program.graph.find_nodes(op="placeholder")
        specs = zip(nodes, program.graph_signature.input_specs, strict=True)
        traced = [
            getattr(spec.arg, "value", node.meta.get("val"))
            for node, spec in specs
            if spec.kind is InputKind.USER_INPUT
        ]
        self._shapes = [item.shape for item in traced if isinstance(item, Tensor)]
        self._ranges = program.range_constraints
        example = program.call_spec.in_spec.unflatten(list(map(_as_traced, traced)))
        super().__init__(name, module, example, None)

    def _check(self, ordered: list[Input]) -> None:
        known: dict[Any, int] = {}
        for item, shape, stated in zip(ordered, self._shapes, self.defaults, strict=True):
            problem = f"it has {len(item.shape)} sizes; expected {len(shape)}"
            if len(item.shape) == len(shape):
                sizes = enumerate(zip(item.shape, shape, strict=True), 1)
                wrong = (
                    f"size {position} is {size}; expected {expected}"
                    for position, (size, traced) in sizes
                    if (expected := self._unmet(size, traced, known))
                )
                problem = next(wrong, "")
            if problem:
                raise InputError(
                    f"--input {item} does not suit {self.name}: {problem}. It was exported with "
                    f"{stated}, and only the sizes in its dynamic_shapes may differ."
                )

    def _unmet(self, size: int, traced: Any, known: dict[Any, int]) -> str | None:
        """Returns what was expected in place of `size`. Adds the symbols it learns to `known`."""
        expression = traced if isinstance(traced, int) else traced.node.expr.subs(known)
        if isinstance(expression, int) or expression.is_number:
            return None if size == expression else str(expression)
        symbol, *others = expression.free_symbols
        if others:
            return None
        # A derived size is a multiple of another, plus a constant.
        offset = int(expression.subs(symbol, 0))
        step = int(expression.subs(symbol, 1)) - offset
        known[symbol], rest = divmod(size - offset, step)
        if rest:
            return f"a multiple of {step}" + (f", plus {offset}" if offset else "")
        limits = self._ranges.get(symbol)
        if limits and limits.lower > max(known[symbol], _ALWAYS_TAKEN):
            return f"at least {step * limits.lower + offset}"
        if limits and limits.upper < known[symbol]:
            return f"at most {step * limits.upper + offset}"
        return None


def _as_traced(item: Any) -> Any:
    if isinstance(item, Tensor):
        return torch.empty(list(map(_as_traced, item.shape)), dtype=item.dtype, device="meta")
    return item.node.hint if isinstance(item, torch.SymInt) else item


def _module_of(program: ExportedProgram) -> nn.Module:
    # Its asserts pin the device and the type, which a plan may choose anew.
    for node in list(program.graph.nodes):
        if "assert_tensor_metadata" in str(node.target):
            program.graph.erase_node(node)
    program.graph_module.recompile()
    try:
        return torch.export.unflatten(program)  # so that its layers have their names
    except Exception:
        flat = program.module()
        del flat.train, flat.eval  # these raise; its mode is part of the program
        return flat


def _tie(module: nn.Module, twins: list[tuple[str, str]]) -> None:
    """torch loads a tied weight as two parameters, which would be counted twice."""
    parameters = dict(module.named_parameters(remove_duplicate=False))
    for name, first in twins:
        if name in parameters and first in parameters:
            owner, _, attribute = name.rpartition(".")
            setattr(module.get_submodule(owner), attribute, parameters[first])


def _follow_device(module: nn.Module, args: Any, kwargs: Any) -> None:
    """The device that it was exported on is written into its ops."""
    tensor = next(iter(tensors_in((args, kwargs))), None)

    def moved(item: Any) -> Any:
        return tensor.device if tensor is not None and isinstance(item, torch.device) else item

    for part in module.modules():
        nodes: list[Node] = list(getattr(getattr(part, "graph", None), "nodes", ()))
        stale = [
            n
            for n in nodes
            if any(
                isinstance(a, torch.device) and a != moved(a) for a in (*n.args, *n.kwargs.values())
            )
        ]
        for node in stale:
            node.args = tuple(map(moved, node.args))
            node.kwargs = {name: moved(item) for name, item in node.kwargs.items()}
        if stale and isinstance(part, torch.fx.GraphModule):
            part.recompile()
