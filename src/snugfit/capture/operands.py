"""Links a kernel's operands and results to the values of a tape."""

from typing import Any

from torch import Tensor

from snugfit._torch.dispatch import Args, Kwargs
from snugfit.capture.kernel import Kernel
from snugfit.capture.operators import Operator, leaves, mapped
from snugfit.capture.prediction import Argument, Fresh, observed
from snugfit.capture.tape import SMALL, Tape
from snugfit.capture.tensors import Layout
from snugfit.capture.values import Ref, Value
from snugfit.graph import Kind


def references(
    tape: Tape, operator: Operator, args: Args, kwargs: Kwargs
) -> tuple[Args, Kwargs, list[Value]]:
    """Returns an op's arguments with a `Ref` for each tensor, and the values that it reads."""
    reads: dict[Value, None] = {}

    def ref(tensor: Tensor) -> Ref:
        value = tape.slot_of(tensor).value
        reads[value] = None
        return Ref(value, Layout.interned(tensor))

    if operator.ignores_data:
        args = (Layout.of(args[0]), *args[1:])
    refs = mapped(ref, Tensor, args)
    return refs, {name: mapped(ref, Tensor, item) for name, item in kwargs.items()}, list(reads)


def placeholders(tape: Tape, kernel: Kernel, operands: list[Tensor]) -> list[Tensor | None]:
    """Gives a kernel a value for each predicted result, and returns the tensors for Python."""
    results: list[Tensor | None] = []
    for result in kernel.prediction.results:
        if isinstance(result, Fresh):
            value = Value(result.nbytes, Kind.ACTIVATION, result.layout, kernel.site)
            kernel.results.append(value)
            results.append(tape.placeholder(value))
        else:
            kernel.results.append(None)
            results.append(operands[result.position] if isinstance(result, Argument) else None)
    kernel.results += [None] * (not results)
    return results


def adopt(tape: Tape, kernel: Kernel, returned: Any) -> Any:
    """Tapes a kernel that has run. Large results go behind placeholders, for a plan to move."""
    kernel.done, kernel.replayable = True, kernel.replayable and not kernel.operator.random
    results = []
    for result in leaves(returned):
        fresh = observed(result) if isinstance(result, Tensor) else None
        value = None
        if fresh and fresh.nbytes > SMALL and fresh.layout.device == tape.device:
            value = Value(fresh.nbytes, Kind.ACTIVATION, fresh.layout, kernel.site)
            value.storage = result.untyped_storage()
            result = tape.placeholder(value)
        kernel.prediction.results.append(fresh)
        kernel.results.append(value)
        results.append(result)
    tape.kernels.append(kernel)
    return results[0] if isinstance(returned, Tensor) else type(returned)(results)
