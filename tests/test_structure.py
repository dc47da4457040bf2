"""The shape of the source, read from its syntax trees. `make lint` checks the layers."""

import ast
from functools import cache
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import pytest
import torch

import snugfit

ROOT = Path(snugfit.__file__).parent
# What has private attributes that no chain of names from `torch` would lead to.
OWNERS = (
    *(torch.Tensor, torch.UntypedStorage, torch.nn.Module(), torch.ops.aten.add.Tensor),
    *(torch.ops.aten.add, torch.ones(1, requires_grad=True).exp().grad_fn),
    *(torch.autograd.function.BackwardCFunction, torch.distributed.ProcessGroup),
    torch.nn.parallel.DistributedDataParallel,
)


@cache
def trees():
    files = sorted(ROOT.rglob("*.py"))
    names = (".".join(file.relative_to(ROOT.parent).with_suffix("").parts) for file in files)
    pairs = zip(names, files, strict=True)
    return {name.removesuffix(".__init__"): ast.parse(file.read_text()) for name, file in pairs}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def private_torch_names(tree):
    attributes = {name for owner in OWNERS for name in dir(owner) if is_private(name)}
    attributes.discard("_addmm_activation")  # ATen's op of that name is what the source means
    from_torch = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                path = f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(".")
                if path[0] == "torch":
                    from_torch.add(alias.asname or alias.name.split(".")[0])
                    yield from filter(is_private, path)
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and is_private(node.attr):
            *owner, _ = ast.unparse(node).split(".")
            is_own_or_op = owner[-1] in ("self", "cls", "super()", "aten", "_aten")
            if not is_own_or_op and (owner[0] in from_torch or node.attr in attributes):
                yield node.attr
        elif isinstance(node, ast.Constant) and node.value in attributes:
            yield node.value


def imports(node):
    """Those under `TYPE_CHECKING` never run."""
    if isinstance(node, ast.ImportFrom):
        for alias in node.names:
            yield name if (name := f"{node.module}.{alias.name}") in trees() else node.module
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from imports(child)


def cycle_among(graph):
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        return error.args[1]
    return None


def test_only_one_package_uses_private_names_of_torch():
    outside = {name: tree for name, tree in trees().items() if "._torch" not in name}
    found = {name: sorted(set(private_torch_names(tree))) for name, tree in outside.items()}
    assert not {name: names for name, names in found.items() if names}


@pytest.mark.parametrize(
    "code",
    [
        "import torch\ntorch._C.Graph",
        "from torch._ops import OpOverload",
        "from torch.optim import optimizer\noptimizer._foreach_supported_types",
        "tensor._version",
        "getattr(op, '_schema')",
    ],
)
def test_each_way_to_reach_a_private_name_is_found(code):
    assert list(private_torch_names(ast.parse(code)))


def test_no_modules_import_each_other():
    assert cycle_among({name: set(imports(tree)) for name, tree in trees().items()}) is None


def test_no_parts_of_a_package_import_each_other():
    """A subpackage counts as one part. `distributed` has parts both above and below `fit`."""
    graph = {}
    for name, tree in trees().items():
        for other in set(imports(tree)) & trees().keys():
            mine, theirs = name.split("."), other.split(".")
            pairs = enumerate(zip(mine, theirs, strict=False))
            depth = next((at for at, (one, two) in pairs if one != two), 0)
            if depth > 1:
                part, imported = (".".join(path[: depth + 1]) for path in (mine, theirs))
                graph.setdefault(part, set()).add(imported)
    assert cycle_among(graph) is None


COLLABORATORS = {
    *("driver", "tape", "planning", "costs", "tiler", "tracker", "stats", "steps", "phases"),
    *("guards", "saver", "pager", "policy", "registration", "footprint", "machine", "executor"),
}


def assigned_fields(tree):
    for node in ast.walk(tree):
        is_field = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        if is_field and ast.unparse(node.value).split(".")[-1].lstrip("_") in COLLABORATORS:
            yield ast.unparse(node)


def test_the_parts_of_the_engine_change_only_their_own_fields():
    assert [*assigned_fields(ast.parse("self._driver.steps += 1"))] == ["self._driver.steps"]
    found = {name: fields for name, tree in trees().items() if (fields := [*assigned_fields(tree)])}
    assert not found
