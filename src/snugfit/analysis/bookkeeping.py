"""In a dry run, computes the masks and positions that a model looks at, and refuses the rest."""

from snugfit._torch import settings
from snugfit.capture.kernel import Kernel, describe_site
from snugfit.capture.tape import SyncPoint, Tape
from snugfit.capture.tensors import has_data
from snugfit.capture.values import Value
from snugfit.errors import UnsupportedError
from snugfit.graph import Kind
from snugfit.units import MiB

_MOST_BYTES = 512 * MiB
_HIGH_DRAW = 0.999  # with which layer drop keeps every layer


def flush(tape: Tape, sync_point: SyncPoint) -> None:
    wanted = [*sync_point.reads, *(slot.value for slot in sync_point.materialize)]
    if (kernels := _recipe(tape, wanted)) is None:
        raise UnsupportedError(
            f"{describe_site(sync_point.site)} needs real data, for {sync_point.name}, and "
            "`plan` runs nothing. Use `fit`, which plans such a model piece by piece."
        )
    with settings.bare():
        for kernel in kernels:
            kernel.run()
            for value in kernel.writes if kernel.operator.name == "rand" else ():
                value.layout.on(value.as_predicted()).fill_(_HIGH_DRAW)
        tape.kernels.sort(key=lambda kernel: not kernel.done)
        for slot in sync_point.materialize:
            tape.materialize(slot)


def _recipe(tape: Tape, wanted: list[Value]) -> list[Kernel] | None:
    """Returns the kernels that make `wanted`; None if they need floating data, or much work."""
    needed, kernels = set(wanted), []
    for kernel in reversed(tape.pending()):
        if not needed.isdisjoint((*kernel.writes, *(change.new for change in kernel.changes))):
            kernels.append(kernel)
            needed.update(kernel.reads)
    made = {value for kernel in kernels for value in kernel.writes}
    if any(not kernel.prediction.call for kernel in kernels):  # it reads a region source
        return None
    if sum(value.nbytes for value in made) > _MOST_BYTES:
        return None
    return kernels[::-1] if all(map(_is_at_hand, needed - made)) else None


def _is_at_hand(value: Value) -> bool:
    if value.storage is None or not has_data(value.storage):
        return False
    is_number = value.layout.numel == 1 and value.kind is not Kind.WEIGHT
    return not (value.external and value.layout.dtype.is_floating_point) or is_number
