"""Stages, rings and offsets: against TFLite Micro, brute force, and sizes worked out by hand."""

from dataclasses import replace
from itertools import pairwise, product

import numpy as np
import pytest
import tiny_models
from firmware import assert_same, random_inputs, reference, run_all
from product_layers import activations, conv, dense, depthwise, pool, reduction
from random_networks import add, like, random_network, reshape
from tflite_files import network, tensor, write

from snugfit import BudgetError
from snugfit.embedded import Layer
from snugfit.embedded.lowering import lower
from snugfit.embedded.pipeline import run_passes
from snugfit.embedded.program import Compiler, compile_network
from snugfit.embedded.proof import prove
from snugfit.embedded.schedule.routine import Loop, Move
from snugfit.embedded.schedule.search import fastest, least_peak, options
from snugfit.embedded.tflite import parse
from snugfit.planner import PlanError, check


def flops(program):
    return sum(op.flops for op in program.plan.graph.ops)


def loops(program):
    return [step for step in program.routine.steps if isinstance(step, Loop)]


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.slow
def test_random_networks_give_tflite_micros_outputs_at_every_budget(seed, tmp_path):
    content = write(model := random_network(seed, "float32" if seed == 0 else "int8"))
    compiler = Compiler(run_passes(parse(content)))
    once, least = compiler.compile(), compiler.compile("min")
    between = compiler.compile((once.arena_bytes + once.plan.plain_peak) // 2)
    inputs = random_inputs(model, runs=2)
    for outputs in run_all([once, least, between], inputs, tmp_path):
        assert_same(outputs, reference(content, inputs), model)


@pytest.mark.parametrize("seed", range(6, 22))
def test_every_budget_from_the_least_is_kept(seed):
    """Each program is proved as it is made."""
    compiler = Compiler(run_passes(random_network(seed, depth=5)))
    once, least = compiler.compile(), compiler.compile("min")
    assert least.arena_bytes <= once.arena_bytes <= once.plan.plain_peak
    assert once.plan.ops_recomputed == 0
    for budget in np.linspace(least.arena_bytes, once.plan.plain_peak, 4).astype(int).tolist():
        assert compiler.compile(budget).arena_bytes <= budget
    assert least.plan.ops_recomputed or least.arena_bytes == once.arena_bytes
    with pytest.raises(BudgetError, match=f"least that works is {least.arena_bytes} bytes") as it:
        compiler.compile(least.arena_bytes - 1)
    assert it.value.needed == least.arena_bytes


@pytest.mark.parametrize("seed", range(8))
def test_the_cut_into_stages_is_the_best_of_all(seed):
    work = lower(run_passes(random_network(seed, depth=3)))
    among, count = options(work, in_place=True, streams=True), len(work.tasks)
    cuts = []
    for marks in product((False, True), repeat=count - 1):
        bounds = [0, *(at + 1 for at, is_cut in enumerate(marks) if is_cut), count]
        ranges = pairwise(bounds)
        cuts.append([[o for o in among if (o.stage.start, o.stage.stop) == it] for it in ranges])
    least = min(max(min(o.peak for o in some) for some in cut) for cut in cuts if all(cut))
    assert least_peak(work, among) == least
    for limit in least, least * 5 // 4:
        fitting = ([[o.cost for o in some if o.peak <= limit] for some in cut] for cut in cuts)
        cheapest = min(sum(map(min, cut)) for cut in fitting if all(cut))
        assert sum(option.cost for option in fastest(work, among, limit)) == cheapest


@pytest.mark.parametrize(
    ("model", "bar"),
    [(tiny_models.keywords, 8192), (tiny_models.wake_words, 33000), (tiny_models.resnet, 20000)],
)
def test_the_usual_models_fit_their_arenas(model, bar):
    program = compile_network(run_passes(model()))
    assert program.arena_bytes <= bar
    assert program.plan.ops_recomputed == 0


def test_more_room_never_costs_time_and_plenty_runs_each_layer_whole():
    compiler = Compiler(run_passes(tiny_models.resnet()))
    least, once = compiler.compile("min"), compiler.compile()
    budgets = least.arena_bytes, 12000, once.arena_bytes, 24000, 10**6
    programs = list(map(compiler.compile, budgets))
    assert [flops(it) for it in programs] == sorted({*map(flops, programs)}, reverse=True)
    assert [it.plan.ops_recomputed > 0 for it in programs] == [True, True, False, False, False]
    assert all(isinstance(it, Loop) and it.rounds == 1 for it in programs[-1].routine.steps)


def float_chain(*channels, taps=(3, 3), size=(16, 10), stride=(1, 1)):
    rng, layers = np.random.default_rng(0), []
    x = tensor((1, *size, channels[0]))
    for count in channels[1:]:
        layers.append(conv(rng, layers[-1].outputs[0] if layers else x, count, taps, stride=stride))
    return network(layers)


def arena_of(model, *passes, **options):
    """Less the kernels' own scratch."""
    program = compile_network(run_passes(model, passes), **options)
    return program.arena_bytes - max(call.task.kernel.scratch for call in program.routine.calls)


def test_a_ring_holds_the_rows_of_one_window():
    row = 10 * 4
    assert arena_of(float_chain(1, 32, 1), "stream_rows") == 2 * 16 * row + 3 * 32 * row
    assert arena_of(float_chain(1, 32, 1, taps=(5, 3)), "stream_rows") == (2 * 16 + 5 * 32) * row
    assert arena_of(float_chain(1, 32, 1), "stream_rows", caller_buffers=True) == 3 * 32 * row


def test_a_convolution_overwrites_its_operand_two_rows_behind():
    assert arena_of(float_chain(8, 8, 8, 8, 8), "work_in_place") == (16 + 2) * 10 * 8 * 4
    assert arena_of(float_chain(8, 8, taps=(1, 1)), "work_in_place") == (16 + 1) * 10 * 8 * 4


def test_itemwise_layers_take_no_room_and_move_nothing():
    rng, x = np.random.default_rng(0), tensor((1, 9, 7, 5))
    first = Layer("TANH", (x,), (like(x, x.shape),))
    flat = reshape(*first.outputs, (1, 315))
    model = network([first, flat, add(rng, *flat.outputs, *flat.outputs, op="MUL")])
    program = compile_network(run_passes(model))
    assert program.arena_bytes == x.nbytes
    assert [type(step) for step in program.routine.steps] == [Loop, Loop]


def test_a_dense_layer_takes_an_image_row_by_row():
    rng, chain = np.random.default_rng(0), float_chain(1, 32)
    flat = reshape(*chain.outputs, (1, 16 * 10 * 32))
    model = network([*chain.layers, flat, dense(rng, *flat.outputs, 4)])
    picture_and_a_row = (16 * 10 + 10 * 32) * 4
    assert 0 < arena_of(model, "skip_flattens", "stream_rows") - picture_and_a_row < 64
    assert arena_of(model, "stream_rows") > chain.outputs[0].nbytes


def test_strips_need_no_budget_where_they_do_not_overlap():
    """But in float32 they would change the order of the mean's sum."""
    rng = np.random.default_rng(0)
    for dtype, strips in ("int8", 8), ("float32", 1):
        first = conv(rng, activations(rng, (1, 16, 16, 1), dtype), 32, (3, 3))
        pooled = pool("MAX_POOL_2D", *first.outputs, (2, 2), stride=(2, 2))
        mean = reduction(rng, "MEAN", *pooled.outputs, [1, 2])
        program = compile_network(run_passes(network([first, pooled, mean])))
        assert (loops(program)[0].strips, program.plan.ops_recomputed) == (strips, 0)


def test_a_one_dimensional_convolution_streams_along_time_through_reshapes():
    rng, x = np.random.default_rng(0), tensor((1, 200, 1))
    layers = []
    for channels in 16, 16, 1:
        layers.append(reshape(x, (1, 1, *x.shape[1:])))
        layers.append(conv(rng, *layers[-1].outputs, channels, (1, 3)))
        layers.append(reshape(*layers[-1].outputs, (1, 200, channels)))
        (x,) = layers[-1].outputs
    assert arena_of(network(layers), "stream_rows") == (2 * 200 + 2 * 3 * 16) * 4


def test_a_deep_network_is_planned_in_stages():
    rng, layers = np.random.default_rng(0), []
    x = activations(rng, (1, 8, 8, 4), "int8")
    for _ in range(120):
        layers.append(depthwise(rng, layers[-1].outputs[0] if layers else x, (3, 3)))
    assert arena_of(network(layers), "work_in_place", "stream_rows") == (8 + 2) * 8 * 4


def test_odd_networks_compile(tmp_path):
    """An input that is unused, one that is an output, and an output that is asked for twice."""
    unused, through, x = (tensor((3, 5)) for _ in range(3))
    layer = Layer("RELU", (x,), (y := tensor((3, 5)),))
    model = network([layer], inputs=[unused, through, x], outputs=[y, through, y])
    empty = network([], inputs=[unused, through, x], outputs=[x, through, x])
    inputs = random_inputs(model, runs=1)
    found = run_all([compile_network(run_passes(it)) for it in (model, empty)], inputs, tmp_path)
    _, b, c = inputs[0]
    assert_same(found[0], [[np.maximum(c, 0), b, np.maximum(c, 0)]], model)
    assert_same(found[1], [[c, b, c]], empty)


def _with_calls(routine, change):
    steps = (
        Loop(tuple(map(change, it.calls))) if isinstance(it, Loop) else it for it in routine.steps
    )
    return routine._replace(steps=tuple(steps))


def _with_views(routine, change):
    def changed(call):
        reads, writes = (tuple(map(change, views)) for views in (call.reads, call.writes))
        return call._replace(reads=reads, writes=writes)

    return _with_calls(routine, changed)


def _early(call):
    return call._replace(beat=call.beat._replace(delay=0)) if call.number == 1 else call


def _narrow(call):
    columns = [(left, right - (call.number == 0)) for left, right in call.columns]
    return call._replace(columns=tuple(columns))


@pytest.mark.parametrize(
    ("budget", "damage"),
    [
        (None, lambda it: _with_views(it, lambda v: v._replace(held=2) if v.held == 3 else v)),
        (None, lambda it: _with_calls(it, _early)),
        (None, lambda it: it._replace(arena_bytes=it.arena_bytes - 4)),
        (None, lambda it: it._replace(steps=it.steps[:-1])),
        (None, lambda it: _with_calls(it, lambda c: c._replace(scratch=c.reads[0].offset))),
        (None, lambda it: _with_calls(it, lambda c: c._replace(totals=c.reads[0].offset))),
        ("min", lambda it: _with_calls(it, _narrow)),
    ],
)
def test_the_proof_catches_a_damaged_routine(budget, damage):
    routine = compile_network(run_passes(tiny_models.keywords()), budget).routine
    with pytest.raises(PlanError):
        prove(damage(routine))


def test_the_proof_catches_a_result_that_gains_on_its_operand_and_a_lost_move():
    routine = compile_network(run_passes(float_chain(8, 8, 8), ["work_in_place"])).routine
    with pytest.raises(PlanError, match="does not find"):
        prove(routine._replace(steps=tuple(s for s in routine.steps if not isinstance(s, Move))))

    def closer(call):
        return call._replace(writes=tuple(v._replace(offset=v.offset + 4) for v in call.writes))

    with pytest.raises(PlanError, match="overwrites what it reads"):
        prove(_with_calls(routine, closer))


def test_the_proof_lets_items_share_memory_only_in_rising_order():
    x = tensor((1, 50))
    model = network([Layer("RELU", (x,), (like(x, x.shape),))])
    routine = compile_network(run_passes(model)).routine

    def ahead(call):
        return call._replace(writes=tuple(v._replace(offset=4) for v in call.writes))

    with pytest.raises(PlanError, match="overwrites what it reads"):
        prove(_with_calls(routine, ahead)._replace(arena_bytes=204))


def test_the_checker_catches_buffers_that_overlap_or_leave_the_arena():
    plan = compile_network(float_chain(2, 3, 4)).plan
    with pytest.raises(PlanError, match="overlaps"):
        check(replace(plan, offsets=(0,) * len(plan.offsets)), plan.planned_peak)
    with pytest.raises(PlanError, match="not inside"):
        check(replace(plan, offsets=tuple(it + 4 for it in plan.offsets)), plan.planned_peak)
