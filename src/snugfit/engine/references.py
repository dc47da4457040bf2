"""What plain PyTorch would hold during a call. A plan frees a tensor after its last use; plain
PyTorch only when no variable refers to it, and a Keras model refers to every layer's result."""

from torch import nn

from snugfit.capture.sites import Sites
from snugfit.capture.tape import Tape
from snugfit.capture.values import Slot
from snugfit.graph import Site


class References(Sites):
    """Counts live tensors whenever an op asks for its site, until they exceed `enough`."""

    def __init__(self, *roots: nn.Module, tape: Tape, enough: int) -> None:
        super().__init__(*roots)
        self._tape, self._enough = tape, enough
        self._alive, self._known, self._most = list[Slot](), len(tape.new_slots), 0

    def here(self) -> Site:
        self.most()
        return super().here()

    def most(self) -> int:
        """Returns the peak bytes of the call's own tensors so far, with an op's workspace."""
        tape = self._tape
        if self._most < self._enough and (fresh := tape.new_slots[self._known :]):
            self._known += len(fresh)
            self._alive += [slot for slot in fresh if not slot.value.external]
            workspace = tape.kernels[-1].prediction.workspace if tape.kernels else 0
            self._most = max(self._most, workspace + sum(s.value.nbytes for s in self._alive))
        # A slot that stayed here would keep its memory after a sync point has dropped it.
        alive = self._alive if self._most < self._enough else ()
        self._alive = [slot for slot in alive if slot.saves or slot.visible]
        return self._most
