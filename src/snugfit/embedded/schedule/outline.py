"""From stages to an ordinary `Graph`, in which each is one op, for the checker and the report."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from snugfit.embedded.kernel import Struct
from snugfit.embedded.lowering import Task, Work, aligned
from snugfit.embedded.network import Array, Tensor
from snugfit.embedded.schedule.search import flops_of
from snugfit.embedded.schedule.stage import Stage
from snugfit.graph import Buffer, Graph, Kind, Op, Site
from snugfit.planner.placement import place

FLASH, CALLER = "flash", "caller"  # the tiers beside the arena
EFFORT = 5 * 10**7  # of a search for offsets: about 0.1 s


class Spot(NamedTuple):
    buffer: int
    offset: int = 0


class Handover(NamedTuple):
    """A tensor's move, before an op runs, from one buffer to the one that overwrites it. If the two
    spots get one address, no byte has to move."""

    source: Spot
    target: Spot
    nbytes: int


class Scene(NamedTuple):
    """What one op of the graph does. Tasks are named by their position in its stage."""

    handover: Handover | None
    stage: Stage | None = None
    tensors: Mapping[Tensor, Spot] = {}
    totals: Mapping[int, Spot] = {}
    scratch: Mapping[int, Spot] = {}


class Outline(NamedTuple):
    graph: Graph
    scenes: tuple[Scene, ...]  # one for each op
    before: Mapping[Tensor, Spot]  # of inputs and state
    after: Mapping[Tensor, Spot]  # of outputs

    @property
    def handovers(self) -> list[Handover]:
        return [scene.handover for scene in self.scenes if scene.handover]


def outline(work: Work, stages: Sequence[Stage]) -> Outline:
    drawing = _Drawing(work)
    before = {tensor: drawing.add(tensor) for tensor in (*work.inputs, *work.states)}
    for tensor in work.states:
        if tensor.stored_initial is not None:
            drawing.add_constant(tensor.stored_initial, tensor.site)
    for stage in stages:
        drawing.add_stage(stage)
    made = {buffer for op in drawing.ops for buffer in op.writes}
    resident = tuple(buffer for buffer in range(len(drawing.buffers)) if buffer not in made)
    graph = Graph(tuple(drawing.buffers), tuple(drawing.ops), resident)
    after = {tensor: drawing.spots[tensor] for tensor in work.outputs}
    return Outline(graph, tuple(drawing.scenes), before, after)


class _Drawing:
    def __init__(self, work: Work) -> None:
        self.work = work
        self.buffers: list[Buffer] = []
        self.ops: list[Op] = []
        self.scenes: list[Scene] = []
        self.spots: dict[Tensor, Spot] = {}  # where each whole tensor is now
        self.in_flash: dict[tuple[str, bytes], int] = {}  # equal constants are stored once

    def add(self, tensor: Tensor, overwrites: int | None = None) -> Spot:
        kind = Kind.OUTPUT if tensor in self.work.outputs else Kind.ACTIVATION
        buffer = Buffer(aligned(tensor.nbytes), kind, overwrites, tensor.site)
        if tensor.is_state:
            buffer = buffer._replace(kind=Kind.STATE)
        elif not self.work.room_for(tensor):
            buffer = buffer._replace(nbytes=0, tier=CALLER, streamed=tensor.nbytes)
        self.spots[tensor] = Spot(self._number(buffer))
        return self.spots[tensor]

    def add_constant(self, array: Array, site: Site) -> int:
        if (content := (array.dtype.name, array.tobytes())) not in self.in_flash:
            buffer = Buffer(0, Kind.WEIGHT, site=site, tier=FLASH, streamed=array.nbytes)
            self.in_flash[content] = self._number(buffer)
        return self.in_flash[content]

    def add_stage(self, stage: Stage) -> None:
        operands = [tensor for task in stage.tasks for tensor in task.reads]
        operands += [] if stage.start else self.work.inputs  # so that one that is unused is freed
        reads = [self.spots[tensor].buffer for tensor in operands if tensor in self.spots]
        reads += [buffer for task in stage.tasks for buffer in self._constants(task)]
        first = len(self.buffers)
        handover = self._overlay(stage)
        for tensor in (tensor for task in stage.tasks for tensor in task.writes):
            if tensor not in stage.rings and tensor not in self.spots:
                self.add(tensor)
        own = self._lasting(stage), self._fleeting(stage)
        rings = {key: spot for it in own for key, spot in it.items() if isinstance(key, Tensor)}
        totals, scratch = ({k: spot for k, spot in it.items() if isinstance(k, int)} for it in own)
        touched = (tensor for task in stage.tasks for tensor in (*task.reads, *task.writes))
        whole = {tensor: self.spots[tensor] for tensor in touched if tensor in self.spots}
        self.scenes.append(Scene(handover, stage, whole | rings, totals, scratch))
        writes = tuple(range(first, len(self.buffers)))
        self.ops.append(_op(stage, tuple(dict.fromkeys(reads)), writes))
        if (overlay := stage.overlay) and overlay.nbytes > aligned(overlay.new.nbytes):
            self._shrink(overlay.new)

    def _overlay(self, stage: Stage) -> Handover | None:
        if not stage.overlay:
            return None
        old, new, lead = stage.overlay
        source = self.spots[old]
        shared = self.add(new, overwrites=source.buffer).buffer
        if stage.overlay.nbytes > aligned(new.nbytes):
            buffer = self.buffers[shared]
            self.buffers[shared] = buffer._replace(
                nbytes=stage.overlay.nbytes, kind=Kind.ACTIVATION
            )
        self.spots[old] = Spot(shared, lead)
        return Handover(source, self.spots[old], old.nbytes)

    def _shrink(self, tensor: Tensor) -> None:
        """Gives up the room that the tensor shared with a larger one."""
        source = self.spots[tensor]
        target = self.add(tensor, overwrites=source.buffer)
        self.scenes.append(Scene(Handover(source, target, tensor.nbytes)))
        self.ops.append(Op("shrink", (source.buffer,), (target.buffer,), site=tensor.site))

    def _lasting(self, stage: Stage) -> dict[Tensor | int, Spot]:
        return {
            key: Spot(self._number(Buffer(nbytes, site=_site(stage, key))))
            for key, nbytes in stage.lasting.items()
        }

    def _fleeting(self, stage: Stage) -> dict[Tensor | int, Spot]:
        """Places a stage's short-lived rows and scratch among themselves, since they take turns
        within each round."""
        if not stage.fleeting:
            return {}
        placed = place(list(stage.fleeting.values()), effort=EFFORT)
        buffer = self._number(Buffer(placed.height, Kind.WORKSPACE, site=stage.tasks[0].site))
        pairs = zip(stage.fleeting, placed.offsets, strict=True)
        return {key: Spot(buffer, offset) for key, offset in pairs}

    def _constants(self, task: Task) -> list[int]:
        tables = [it for it in task.kernel.constants.values() if not isinstance(it, Struct)]
        arrays = [*tables, *(tensor.data for tensor in task.reads if tensor.data is not None)]
        return [self.add_constant(array, task.site) for array in arrays]

    def _number(self, buffer: Buffer) -> int:
        self.buffers.append(buffer)
        return len(self.buffers) - 1


def _site(stage: Stage, key: Tensor | int) -> Site:
    return key.site if isinstance(key, Tensor) else stage.tasks[key].site


def _op(stage: Stage, reads: tuple[int, ...], writes: tuple[int, ...]) -> Op:
    tasks = stage.tasks
    touched = [tensor for task in tasks for tensor in (*task.reads, *task.writes)]
    is_group = len(tasks) > 1
    return Op(
        name="stream" if is_group else tasks[0].layer.op,
        reads=reads,
        writes=writes,
        flops=flops_of(stage),
        traffic=sum(tensor.nbytes for tensor in touched),
        ordered=any(tensor.is_state for tensor in touched),
        site=tasks[0].site,
        tiles=max((beat.rows for beat in stage.beats), default=1) * len(stage.columns(0)),
        replays=sum(map(stage.recomputes, range(len(tasks)))),
        precision="float32" if any(tensor.dtype == "float32" for tensor in touched) else "int8",
        members=tuple((task.layer.op, task.site) for task in tasks) if is_group else (),
    )
