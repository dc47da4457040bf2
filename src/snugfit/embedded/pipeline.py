"""Named passes, and the order that they run in."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from difflib import get_close_matches

from snugfit.embedded import rewrites
from snugfit.embedded.network import Network, Tensor
from snugfit.embedded.plugins import explained
from snugfit.embedded.transposes import cancel_transposes
from snugfit.errors import InputError

Pass = Callable[[Network], Network]

_BUILT_IN: dict[str, Pass] = {
    it.__name__: it
    for it in (
        *(rewrites.prune, rewrites.fold_constants, cancel_transposes, rewrites.fuse_activations),
        *(rewrites.skip_flattens, rewrites.reorder, rewrites.work_in_place, rewrites.stream_rows),
    )
}
DEFAULT_PASSES = tuple(_BUILT_IN)
_PASSES = dict(_BUILT_IN)


def register_pass(name: str) -> Callable[[Pass], Pass]:
    """Decorates a function from a network to a new one. It runs where `passes` names it."""
    if not name.isidentifier():
        raise ValueError(f"{name!r} cannot name a pass: use letters, digits and underscores")

    def register(function: Pass) -> Pass:
        _PASSES[name] = explained(f"the pass {name}")(function)
        return function

    return register


def after_each(network: Network, passes: Sequence[str]) -> Iterator[tuple[str, Network]]:
    """Runs the passes, and yields the name of each with the network that it leaves."""
    for name in passes:
        if name not in _PASSES:
            raise InputError(f"there is no pass {name!r}; there are {', '.join(_PASSES)}")
    for name in passes:
        network = _PASSES[name](network)
        if fault := _fault(network):
            raise InputError(f"the pass {name} {fault}")
        yield name, network


def run_passes(network: Network, passes: Sequence[str] = DEFAULT_PASSES) -> Network:
    return [network, *(it for _, it in after_each(network, passes))][-1]


def with_outputs(network: Network, wanted: Sequence[str | int]) -> Network:
    """Returns the network with other outputs. Each is a tensor's name, or its number in the
    file."""
    outputs = tuple(_named(network, str(it)) for it in wanted)
    return replace(network, outputs=outputs or network.outputs)


def _named(network: Network, name: str) -> Tensor:
    known = [*network.inputs, *(tensor for layer in network.layers for tensor in layer.outputs)]
    found = {tensor for tensor in known if tensor.name == name}
    if not found:
        numbered = enumerate(network.tensors)
        found = {tensor for at, tensor in numbered if tensor and str(at) == name.strip()} & {*known}
    if not found:  # a converter joins the names of the ops that it fuses
        found = {tensor for tensor in known if name in tensor.name.split(";")}
    if len(found) == 1:
        return found.pop()
    if found:
        numbers = ", ".join(str(at) for at, it in enumerate(network.tensors) if it in found)
        raise InputError(
            f"several tensors are named {name!r}; give one of their numbers: {numbers}"
        )
    near = get_close_matches(name, [tensor.name for tensor in known], cutoff=0.4)
    advice = f"; did you mean {' or '.join(map(repr, near))}?" if near else ""
    raise InputError(f"no layer makes a tensor with the name or the number {name!r}{advice}")


def _fault(network: object) -> str | None:
    if not isinstance(network, Network):
        return f"returned a {type(network).__name__}, and not a Network"
    for field in "layers", "inputs", "outputs":
        if not isinstance(getattr(network, field), tuple | list):
            return f"did not give a tuple as the network's {field}"
    if not network.outputs:
        return "left no outputs"
    made = set(network.inputs)

    def is_missing(tensor: Tensor) -> bool:
        return not (tensor in made or tensor.is_state or tensor.flaw) and tensor.data is None

    for layer in network.layers:
        if missing := next(filter(is_missing, layer.operands), None):
            return f"left {missing.name!r} to be read before it is made"
        if twice := next((it for it in layer.outputs if it in made and not it.is_state), None):
            return f"left {twice.name!r} to be made twice"
        made.update(layer.outputs)
    if missing := next(filter(is_missing, network.outputs), None):
        return f"left nothing that makes the output {missing.name!r}"
    return None
