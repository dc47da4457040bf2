"""Counts the turns of kernels that go item by item, of copies, and of products of vectors."""

from math import prod
from types import SimpleNamespace

from snugfit.embedded.estimates.filters import count_products
from snugfit.embedded.estimates.tally import Statement, counts, parts, whole

_DOTS, _WIDENED = 32, 64  # SF_DOTS, and the items that sf_dot_s8 takes at a time


def plainly(it: Statement) -> None:
    """Counts a function whose loops are not known, by its results and by its FLOPs."""
    if it.function.startswith("sf_finish"):  # it is counted with the start of its totals
        return
    items = sum(view.tensor.size for view in it.call.writes)
    it.add_own(pixel=it.pixels)
    it.add(it.function, it.repeats, item=items, flop=it.call.task.kernel.flops)


@counts("memcpy", "memset")
def _bytes(it: Statement) -> None:
    if it.arguments[-1].isdigit():
        is_start = it.call.task.gathers
        it.copy(it.function, 1 if is_start else it.calls, nbytes := int(it.arguments[-1]), nbytes)


@counts("sf_resize_nearest")
def _nearest(it: Statement) -> None:
    it.add_own(pixel=it.pixels)
    it.copy("memcpy", it.pixels, nbytes := it.call.writes[0].pixel_bytes, nbytes)


@counts("sf_space_to_depth", "sf_depth_to_space")
def _blocks(it: Statement) -> None:
    nbytes = int(it.arguments[-1]) * min(
        it.call.reads[0].pixel_bytes, it.call.writes[0].pixel_bytes
    )
    runs = it.repeats * it.call.writes[0].tensor.nbytes / nbytes
    it.add_own(run=runs)
    it.copy("memcpy", runs, nbytes, nbytes)


@counts("sf_gather")
def _gather(it: Statement) -> None:
    lookup = it.struct("lookup")
    slices = it.pixels * lookup.per_pixel
    it.add_own(slice=slices, index=slices * lookup.depth)
    if it.arguments[-1] == "NULL":
        it.copy("memcpy", slices, lookup.run, lookup.run)
    else:
        it.add(it.function, slices, item=lookup.run)


@counts("sf_update_slice")
def _update_slice(it: Statement) -> None:
    update = it.struct("update")
    it.add_own(axis=update.rank, run=update.runs, run_axis=update.runs * update.rank)
    it.copy("memcpy", update.runs, update.run, update.run)
    _keep(it, 1, it.call.writes[0].tensor.nbytes)


@counts("sf_map_pixels")
def _map_pixels(it: Statement) -> None:
    function, x, y = it.arguments[3], it.call.reads[0].tensor, it.call.writes[0].tensor
    it.add_own()
    if function == "sf_keep_bytes":
        _keep(it, it.rows, it.pixels * it.call.reads[0].pixel_bytes // max(it.rows, 1))
        return
    it.add(function, call=it.rows, item=it.repeats * x.size)
    if "softmax" in function or "normalize" in function:
        it.add(function, it.repeats, vector=prod(x.shape[:-1]))
    elif "extreme" in function or "cumsum" in function:
        it.add(function, it.repeats, vector=x.size / it.struct("params").length)
    elif "cast" in function:
        it.add(function, it.repeats * x.size, wide=max(x.itemsize, y.itemsize) > 4, byte=x.itemsize)


def _keep(it: Statement, times: float, nbytes: int) -> None:
    if it.call.reads[0].offset != it.call.writes[0].offset:
        it.copy("memmove", times, nbytes, nbytes)


@counts("sf_each_line")
def _each_line(it: Statement) -> None:
    _lines(it, it.arguments[7], it.struct(it.arguments[5]), it.struct(it.arguments[1]))


@counts("sf_copy", "sf_copy_across")
def _copy(it: Statement) -> None:
    nest, track, passes = it.struct(it.arguments[3]), it.struct(it.arguments[1]), 1
    if it.function == "sf_copy_across":
        passes, nest.depth, nest.counts = nest.counts[0], 1, nest.counts[1:]
        nest.steps, track.steps = nest.steps[1:], track.steps[1:]
    it.add(it.function, call=it.calls)
    _lines(it, "sf_copy_line", nest, track, passes)


def _lines(
    it: Statement, function: str, nest: SimpleNamespace, track: SimpleNamespace, passes: int = 1
) -> None:
    height = passes * (nest.bottom - nest.top)
    it.add("sf_each_line", call=passes * it.calls)
    for left, right in it.strips:
        if (width := min(right, nest.right) - max(left, nest.left)) <= 0:
            continue
        count = nest.counts[0] * (1 if nest.depth > 1 else width)
        lines = height * width * prod(nest.counts[: nest.depth]) // count
        it.add("sf_each_line", row=height, line=lines, loop=(lines - height) * (nest.depth - 1))
        it.add(function, lines, call=1)
        if function == "sf_keep_line" and track.steps[0] == nest.run:
            _keep(it, lines, count * nest.run)
        elif function in ("sf_copy_line", "sf_keep_line"):
            _copy_line(it, lines, count, nest.run, track.steps[0], nest.steps[0])
        elif "matmul" in function:
            _matmul(it, function, lines, count)
        elif function == "sf_select_line":
            it.add(function, lines * count, item=1, byte=nest.run)
        else:
            it.add(function, lines, item=count, vector=whole(count, 4) * it.has_helium)


def _copy_line(it: Statement, lines: int, count: int, run: int, source: int, target: int) -> None:
    if source == target == run:
        it.copy("memcpy", lines, count * run, count * run)
    elif (source, target) == (0, run):  # taken to be of zeros, as padding mostly is
        it.add("sf_copy_line", lines, fill=1)
        it.copy("memset", lines, count * run, count * run)
    elif run in (1, 2, 4):
        it.add("sf_copy_line", lines, **{f"item of {run}": count})
    else:
        it.add("sf_copy_line", lines, item=count)
        it.copy("memcpy", lines * count, run, source, target)


def _matmul(it: Statement, function: str, lines: int, count: int) -> None:
    depth, step, _, item_step, _, zero = it.struct("params").dots
    it.add(function, lines * count, item=1, product=depth * (function != "sf_matmul_s8"))
    if function == "sf_matmul_s8":
        is_row = it.call.writes[0].tensor.shape[-1] > 1
        for size, blocks in parts(count, _DOTS if is_row else 1).items():
            it.add(function, lines * blocks, block=1)
            it.add("sf_dot_s8", lines * blocks * depth, strided=step > 1, summed=zero != 0)
            it.add("sf_dot_s8", lines * blocks * size, offset=zero != 0)
            _dots(it, lines * blocks, size, depth, by_rows=item_step == 1)


@counts("sf_svdf_s8", "sf_svdf_f32")
def _svdf(it: Statement) -> None:
    shape = it.struct("shape")
    filters = shape.batches * shape.filters
    lanes = 4 if it.has_helium and it.function == "sf_svdf_s8" else 1
    it.add_own(unit=filters / shape.rank, filter=filters)
    it.add(it.function, filters, ages=shape.memory > 1, age=whole(shape.memory - 1, lanes))
    if it.function == "sf_svdf_f32":
        it.add(it.function, product=filters * shape.depth)
        return
    for size, blocks in parts(shape.filters, _DOTS).items():
        _dots(it, shape.batches * blocks, size, shape.depth)


@counts("sf_lstm", "sf_lstm_f32")
def _lstm(it: Statement) -> None:
    shape = it.struct("shape")
    function = it.arguments[-1] if it.function == "sf_lstm" else it.function
    it.add(function, call=1, step=shape.count, unit=shape.count * shape.units)
    for units, blocks in parts(shape.units, 4 if function == "sf_lstm_f32" else _DOTS // 4).items():
        times, items = shape.count * blocks, shape.depth + shape.units
        it.add(function, times, block=1)
        if function == "sf_add_to_gates_s8":
            for depth in shape.depth, shape.units:
                count_products(it, "sf_multiply_s8", times, 1, 4 * units, depth)
        else:
            it.add(function, times * items, item=1, product=units)


def _dots(it: Statement, times: int, count: int, depth: int, *, by_rows: bool = True) -> None:
    for items, chunks in parts(depth, _WIDENED).items():
        each = times * chunks
        it.add("sf_dot_s8", each, call=1, item=items)
        if by_rows:
            steps, left = (whole(items, 8), 0) if it.has_helium else divmod(items, 4)
            quads, rest = divmod(count, 4)
            it.add("sf_dot_rows", each * quads, quad=1, step=steps, ragged=left > 0, left=left)
            it.add("sf_dot_rows", each * rest, rest=1, rest_item=items)
        else:
            wide, rest = divmod(count, 16 if it.has_helium else 4)
            rest = whole(rest, 4) if it.has_helium else rest
            it.add("sf_dot_columns", each, wide=wide, rest=rest)
            it.add("sf_dot_columns", each * items, wide_step=wide, rest_step=rest)
