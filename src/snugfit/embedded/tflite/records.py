"""What a file says, as plain data that has not been checked."""

from typing import Any, NamedTuple

from snugfit.embedded.network import Array, Quantization
from snugfit.errors import InputError

# The ops that call subgraphs, each with the options that give their numbers.
CALLS = {
    "IF": ("then_subgraph_index", "else_subgraph_index"),
    "WHILE": ("cond_subgraph_index", "body_subgraph_index"),
    "STABLEHLO_COMPOSITE": ("decomposition_subgraph_index",),
}


class TensorRecord(NamedTuple):
    name: str
    type: str  # "INT8"
    shape: tuple[int, ...]
    signature: tuple[int, ...]  # the shape with -1 for each open size, or nothing
    quantization: Quantization | None
    content: Array  # a view of the file's bytes; empty unless it is constant
    is_variable: bool
    encoding: str  # "sparse", "external" or "blocks", unless it is stored plainly


class OpRecord(NamedTuple):
    op: str
    inputs: tuple[int, ...]  # -1 where an optional one is left out
    outputs: tuple[int, ...]
    options: dict[str, Any]


class Subgraph(NamedTuple):
    """The numbers of its tensors are in range."""

    tensors: tuple[TensorRecord, ...]
    ops: tuple[OpRecord, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


def damaged(how: str) -> InputError:
    return InputError(f"it is damaged: {how}")
