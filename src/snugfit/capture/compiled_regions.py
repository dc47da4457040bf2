"""Records a region of `torch.compile` kernel by kernel, so that a plan can work between them.

Inductor writes a Python function for each region, which allocates buffers and launches kernels on
them. A copy of that function makes each allocation and each launch an op. The kernels and their
arguments stay the same, and so the results do.
"""

import ast
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from snugfit._torch import inductor
from snugfit._torch.modes import thread
from snugfit._torch.tensors import storage_of
from snugfit.capture.launches import Launcher, Routine
from snugfit.capture.tensors import Layout, has_data

Call = Callable[[list[Any]], Any]

_COPY = "_snugfit_call"  # where a region's module holds it
_KINDS = "cpp_pybinding", "triton"  # of kernels, by the method that builds them
_DEVICES = "cpu", "cuda"
_BUFFER = re.compile(r"buf\d+|workspace_\d+")


def recordable(region: Any) -> Call | None:
    """Returns a region's function in a form that can be recorded, if it has one."""
    if not (namespace := inductor.namespace_of(region)):
        return None
    if _COPY not in namespace:
        kernels = dict(_kernels(tree := ast.parse(region.source_code)))
        is_known = all(call.func.attr in _KINDS for call in kernels.values())
        namespace[_COPY] = is_known and _Rewriter(region, namespace, kernels).function(tree)
    call, positions = namespace[_COPY], region.inputs_to_check
    return partial(_with_aligned, call, positions, region.mutated_input_idxs) if call else None


def _kernels(module: ast.Module) -> Iterator[tuple[str, Any]]:
    """Yields the name of each kernel, and the call that builds it."""
    for statement in module.body:
        match statement:
            case ast.Assign(
                [ast.Name(name)], ast.Call(ast.Attribute(ast.Name("async_compile"))) as call
            ):
                yield name, call


class _Rewriter(ast.NodeTransformer):
    def __init__(self, region: Any, namespace: dict[str, Any], kernels: dict[str, Any]) -> None:
        self._mutated = set(region.mutated_inputs)
        self._kernels, self._lines = kernels, region.source_code.splitlines()
        self._namespace: dict[str, Any] = namespace | {
            f"empty_strided_{it}": partial(_new, it) for it in _DEVICES
        }
        self._namespace |= {
            "reinterpret_tensor": partial(_tracked, namespace["reinterpret_tensor"]),
            "copy_if_misaligned": _aligned,
            "_unshared": _unshared,
        }
        self._results: dict[ast.Call, list[ast.expr]] = {}  # what a launch only writes to

    def function(self, module: ast.Module) -> Call:
        module.body = [it for it in module.body if isinstance(it, ast.FunctionDef | ast.ClassDef)]
        self.visit(module)
        names = self._namespace
        exec(compile(ast.fix_missing_locations(module), names["__file__"], "exec"), names)
        if "Runner" not in names:
            return names["call"]  # type: ignore[no-any-return]
        parts = [names[name] for name in names if re.fullmatch(r"partition_\d+", name)]
        return partial(names["Runner"].call, SimpleNamespace(partitions=parts))

    def visit_Call(self, call: ast.Call) -> ast.Call:
        match call.func:
            case ast.Name(name) if name in self._kernels:
                routine = self._cpp_routine(name, call)
            case ast.Attribute(ast.Name(name), "run") if name in self._kernels:
                routine = self._triton_routine(name, call)
            case _:
                self._results[call] = [it.value for it in call.keywords if it.arg == "out"]
                return call
        self._namespace[own := f"_launch_{call.lineno}"] = Launcher(routine)
        call.func, call.keywords = ast.Name(own, ast.Load()), []
        return call

    def _cpp_routine(self, name: str, call: ast.Call) -> Routine:
        kinds, source = map(ast.literal_eval, self._kernels[name].args[:2])
        declared = re.search(r'extern "C"[^(]*\(([^)]*)\)', source)
        if declared and len(names := re.findall(r"(\w+)\s*(?:,|$)", declared[1])) == len(kinds):
            self._note_results(call, names)
        written = frozenset(at for at, kind in enumerate(kinds) if not kind.startswith("const "))
        return Routine(self._namespace[name], written)

    def _triton_routine(self, name: str, call: ast.Call) -> Routine:
        kernel = self._namespace[name]
        written = {at for at, item in enumerate(call.args) if self._may_change(item)}
        if inductor.is_generated(kernel):
            self._note_results(call, names := inductor.triton_parameters(kernel))
            written = {at for at, it in enumerate(names) if not it.startswith("in_ptr")}
        tuning = partial(_tuning_workspace, kernel)
        return Routine(partial(_run_triton, kernel), frozenset(written), tuning)

    def _note_results(self, call: ast.Call, names: list[str]) -> None:
        named = zip(names, call.args, strict=False)
        self._results[call] = [item for name, item in named if name.startswith("out_ptr")]

    def _may_change(self, argument: ast.expr) -> bool:
        return any(_BUFFER.fullmatch(name) or name in self._mutated for name in _names(argument))

    def generic_visit(self, node: ast.AST) -> ast.AST:
        super().generic_visit(node)
        if isinstance(node, ast.FunctionDef | ast.With):
            self._end_reuse(node.body)
        return node

    def _end_reuse(self, body: list[ast.stmt]) -> None:
        """Gives a result memory of its own where Inductor has handed it a dead buffer's. The old
        contents would otherwise count as an operand, and be recomputed or loaded for nothing."""
        for at, statement in enumerate(body):
            match statement:
                case ast.Assign([ast.Name(name)]) if "# reuse" in self._lines[statement.lineno - 1]:
                    first = next((it for it in body[at + 1 :] if name in _names(it)), None)
                    if first and self._only_writes(first, name):
                        own = ast.Name("_unshared", ast.Load())
                        statement.value = ast.Call(own, [statement.value], [])

    def _only_writes(self, statement: ast.stmt, name: str) -> bool:
        if not (isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call)):
            return False
        results = [it for it in self._results.get(statement.value, ()) if isinstance(it, ast.Name)]
        return _names(statement).count(name) == 1 and name in (it.id for it in results)


def _names(node: ast.AST) -> list[str]:
    return [it.id for it in ast.walk(node) if isinstance(it, ast.Name)]


def _new(device: str, shape: Sequence[int], stride: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(shape, stride, dtype=dtype, device=device)


def _unshared(dead: Tensor) -> Tensor:
    return torch.empty_strided(dead.shape, dead.stride(), dtype=dead.dtype, device=dead.device)


def _tracked(make_view: Callable[..., Tensor], *args: Any) -> Tensor:
    view = make_view(*args)
    for listener in thread.recorders:
        listener.track(view)
    return view


def _aligned(tensor: Tensor) -> Tensor:
    """Returns a tensor, or a copy if kernels cannot take its address. New storages are aligned."""
    storage = storage_of(tensor)
    start = storage.data_ptr() if has_data(storage) else 0
    if not (start + tensor.storage_offset() * tensor.itemsize) % inductor.ALIGNMENT:
        return tensor
    span = Layout.of(tensor)._replace(offset=0).span // tensor.itemsize
    return tensor.as_strided((span,), (1,)).clone().as_strided(tensor.shape, tensor.stride())


def _with_aligned(
    call: Call, positions: Sequence[int], mutated: set[int], inputs: list[Any]
) -> Any:
    copies = []
    for at in positions:
        if (aligned := _aligned(inputs[at])) is not inputs[at]:
            copies += [(inputs[at], aligned)] * (at in mutated)
            inputs[at] = aligned
        del aligned  # the region frees each input after its last use
    results = call(inputs)
    for original, copy in copies:
        original.copy_(copy)
    return results


def _run_triton(kernel: Any, *args: Any) -> None:
    device = next(item.device for item in args if isinstance(item, Tensor))
    with torch.cuda.device(device):
        kernel.run(*args, stream=inductor.raw_stream(device.index))


def _tuning_workspace(kernel: Any, written: Sequence[Layout]) -> int:
    """The first launch times several variants, on copies, and flushes the cache between them."""
    if not (written and inductor.will_autotune(kernel)):
        return 0
    cache = torch.cuda.get_device_properties(written[0].device).L2_cache_size
    return int(cache) + sum(layout.span for layout in written)
