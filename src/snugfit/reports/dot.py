"""The planned graph in Graphviz's DOT: ops in boxes by module, and tensors as edges."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from snugfit.graph import Graph, Kind, Op, Phase, Run, Store
from snugfit.reports.html.text import counted, format_flops, format_seconds, group_numbers
from snugfit.reports.priced_plan import PricedPlan
from snugfit.reports.summary import basis
from snugfit.terminal import printable
from snugfit.units import format_bytes

_FILLS = {Phase.FORWARD: "#dbe7f8", Phase.BACKWARD: "#d5eeea"}
_OTHER_FILL, _RECOMPUTED_FILL, _OFFLOADED = "#eef0f3", "#fde3b0", "#8659c9"
# Graphviz refuses a quoted string of more than 16 KiB, and a character can take five bytes.
_LONGEST_PIECE = 3000
_DEEPEST = 32  # frames in frames


@dataclass
class _Box:
    """A pass or a module, with the ops and the modules in it."""

    ops: list[int] = field(default_factory=list)
    inner: dict[str, "_Box"] = field(default_factory=dict)


def dot(analysis: PricedPlan) -> str:
    setting = f"{analysis.hardware.name}, in {format_bytes(analysis.budget)}: {basis(analysis)}"
    title = _label([analysis.model, setting])
    lines = [
        "digraph snugfit {",
        f'graph [label={title}, labelloc=t, fontname=Helvetica, color="#b8c0cc"]',
        # The older ranking can fail on edges between clusters. The limits trade looks for speed.
        "graph [newrank=true, nslimit=2, mclimit=0.5]",
        'node [shape=box, style="filled,rounded", fontname=Helvetica, fontsize=11]',
        'edge [color="#667085", fontname=Helvetica, fontsize=9]',
        *_box_lines(
            _boxes(analysis.graph, has_passes=not analysis.firmware), "cluster", _nodes(analysis)
        ),
        *_edges(analysis),
        "}",
    ]
    return "\n".join(lines) + "\n"


def _boxes(graph: Graph, has_passes: bool) -> _Box:
    """Nests the ops by module. Each pass has its own boxes, since one around both would span the
    whole drawing."""
    root = _Box()
    for index, op in enumerate(graph.ops):
        box = root
        for name in [op.phase.value] * has_passes + _home(op) if op.phase in _FILLS else []:
            box = box.inner.setdefault(name, _Box())
        box.ops.append(index)
    return root


def _home(op: Op) -> list[str]:
    """Returns the path of the innermost module that holds all of its kernels."""
    modules = [site.module for _, site in op.members] or [op.site.module]
    path = []
    for names in zip(*(module.split(".") if module else [] for module in modules), strict=False):
        if len(set(names)) > 1:
            break
        path.append(names[0])
    return path[:_DEEPEST]


def _box_lines(box: _Box, key: str, nodes: Sequence[str]) -> Iterator[str]:
    yield from (nodes[index] for index in box.ops)
    for number, (name, inner) in enumerate(box.inner.items()):
        yield f"subgraph {key}_{number} {{"
        yield f"  graph [label={_label([name])}, labeljust=l, fontsize=11]"
        yield from (f"  {line}" for line in _box_lines(inner, f"{key}_{number}", nodes))
        yield "}"


def _nodes(analysis: PricedPlan) -> list[str]:
    graph, groups = analysis.graph, group_numbers(analysis.graph)
    runs = [int(index < graph.done) for index in range(len(graph.ops))]
    for step in analysis.steps:
        if isinstance(step, Run):
            runs[step.op] += 1
    nodes, part = [], "row" if analysis.firmware else "tile"
    for index, op in enumerate(graph.ops):
        lines, fill, border = [op.name], _FILLS.get(op.phase, _OTHER_FILL), ""
        if index in groups:
            lines = [f"group {groups[index]}: {counted(op.tiles, part)}"]
            members = op.members or [(op.name, op.site)]
            lines += [f"{name} in {site.module}" if site.module else name for name, site in members]
            border = ", peripheries=2"
        costs = [format_seconds(analysis.hardware.speeds.seconds(op))]
        costs += [format_flops(op.flops)] if op.flops else []
        lines.append(", ".join(costs))
        if runs[index] > 1:
            lines.append(f"runs {runs[index]} times")
            fill = _RECOMPUTED_FILL
        nodes.append(f'op{index} [label={_label(lines)}, fillcolor="{fill}"{border}]')
    return nodes


def _edges(analysis: PricedPlan) -> Iterator[str]:
    """Yields an edge from each input or op to each op that reads it. Weights get none."""
    graph = analysis.graph
    origins = {b: (f"op{i}", op.phase) for i, op in enumerate(graph.ops) for b in op.writes}
    for index, buffer in enumerate(graph.buffers):
        # A program may overwrite its inputs, so to the planner they are activations.
        is_given = analysis.firmware and buffer.kind not in (Kind.WEIGHT, Kind.STATE)
        if (buffer.kind is Kind.INPUT or is_given) and index not in origins:
            origins[index] = f"input{index}", Phase.FORWARD
            yield f'input{index} [label="input", shape=ellipse, fillcolor="{_OTHER_FILL}"]'
    stored = {b: s.tier for s in analysis.steps if isinstance(s, Store) for b in s.buffers}
    for index, op in enumerate(graph.ops):
        reads: dict[tuple[str, Phase], list[int]] = defaultdict(list)
        for read in dict.fromkeys(op.reads):
            if read in origins:
                reads[origins[read]].append(read)
        for (origin, phase), buffers in reads.items():
            # What the forward pass stores is read from memory until the backward pass.
            style = _edge_style(graph, buffers, stored if op.phase is Phase.BACKWARD else {})
            # The backward pass climbs back up beside the forward one. Below it, each saved tensor
            # would span the drawing, and laying out ResNet-50 would take Graphviz minutes.
            if phase is not Phase.BACKWARD:
                beside = ", minlen=0" if op.phase is Phase.BACKWARD else ""
                yield f"{origin} -> op{index} [{style}{beside}]"
            elif op.phase is not Phase.RETURN:  # which only collects the weights' gradients
                yield f"op{index} -> {origin} [{style}, dir=back]"


def _edge_style(graph: Graph, buffers: Sequence[int], stored: Mapping[int, str]) -> str:
    size = format_bytes(sum(graph.buffers[b].streamed or graph.buffers[b].nbytes for b in buffers))
    size += ", paged" * all(graph.buffers[b].kind.label == Kind.PAGED for b in buffers)
    if tiers := sorted({tier for b in buffers if (tier := graph.buffers[b].tier or stored.get(b))}):
        label = _label([size, f"via {' and '.join(tiers)}"])
        return f'label={label}, style=dashed, color="{_OFFLOADED}"'
    return f"label={_label([size])}"


def _label(lines: Sequence[str]) -> str:
    """Returns a quoted label that shows these lines as they are."""
    text = "\n".join(map(printable, lines))
    # Graphviz expands backslash codes and HTML's entities, also in a plain label.
    escapes = str.maketrans({"\\": r"\\", '"': r"\"", "&": "&amp;", "\n": r"\n"})
    pieces = (text[at : at + _LONGEST_PIECE] for at in range(0, len(text) or 1, _LONGEST_PIECE))
    return " + ".join(f'"{piece.translate(escapes)}"' for piece in pieces)
