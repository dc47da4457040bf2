import json
from dataclasses import replace
from pathlib import Path

import pytest
from graphs import device, training_graph

from snugfit import planner
from snugfit.cost.catalog import virtual
from snugfit.errors import InputError
from snugfit.graph import Run, Site
from snugfit.reports import Analysis, Firmware, Point, saved

FIXTURES = Path(__file__).parents[1] / "planner"


@pytest.fixture(scope="module")
def plan():
    return planner.least_plan(training_graph(3, 12), device(), effort=0)


@pytest.fixture(scope="module")
def analysis(plan):
    odd_site = Site("blöcke.0", "caf\udce9/model.py:3")  # a path that is not UTF-8
    plain = plan.graph._replace(ops=tuple(op._replace(site=odd_site) for op in plan.graph.ops))
    return Analysis(
        **{**vars(plan), "untiled_peak": plan.plain_peak},
        model="<b>net</b>",
        inputs=("1x3x8x8 float32",),
        hardware=virtual(FIXTURES.parent / "cost" / "device-v1.toml"),
        budget=plan.planned_peak + 5,
        plain=plain,
        measured=True,
        sweep=(Point(100, 90, 1.5, 10, 2, 1),),
    )


def test_an_analysis_comes_back_as_it_was(analysis, tmp_path):
    analysis.save(tmp_path / "plan.json")
    assert Analysis.load(tmp_path / "plan.json") == analysis


def test_the_planner_reads_the_same_file_as_a_plan(analysis, plan):
    expected = replace(plan, untiled_peak=plan.plain_peak)
    assert planner.from_json(saved.to_json(analysis)) == expected


def test_a_stored_analysis_opens():
    found = Analysis.load(FIXTURES / "plan-v6-analysis.json")
    assert (found.model, found.budget, found.hardware.cluster.size) == ("tiny", 1500, 2)
    assert (found.plain_step_seconds, found.flops, found.at_plain_peak.nbytes) == (1.5, 8000, 9000)
    assert found.sweep == (Point(1500, 1300, 2.52, 4100, 0, 4),)


def test_a_stored_analysis_opens_with_its_exchange():
    found = Analysis.load(FIXTURES / "plan-v6-cluster.json")
    assert found.exchange.traffic == (0.5, 600, 0)
    assert (found.exchange.sharded.tables, found.plain_exchange_seconds) == (("words",), 0.25)


def test_a_stored_program_opens_with_its_offsets():
    found = Analysis.load(FIXTURES / "plan-v6.json")
    assert found.firmware == Firmware(("1x256 float32",), has_budget=False)
    assert len(found.offsets) == len(found.graph.buffers)
    assert (found.summary()["flash_bytes"], found.summary()["budget"]) == (2976, None)


@pytest.fixture(params=["plan-v6-tiled.json", "timed", "untimed", "timeless"])
def bare_file(request, plan, tmp_path):
    if request.param.endswith(".json"):
        return FIXTURES / request.param
    if request.param != "timed":
        seconds = None if request.param == "untimed" else 0.0
        ops = tuple(op._replace(seconds=seconds) for op in plan.graph.ops)
        plan = replace(plan, graph=plan.graph._replace(ops=ops))
    (tmp_path / "bare.json").write_text(planner.to_json(plan))
    return tmp_path / "bare.json"


def test_a_bare_plan_opens_on_a_stand_in_with_its_own_totals(bare_file, tmp_path):
    plan, found = planner.from_json(bare_file.read_bytes()), Analysis.load(bare_file)
    assert (found.hardware.name, found.measured, found.inputs) == (saved.UNKNOWN, False, ())
    assert (found.plain_peak, found.planned_peak) == (plan.plain_peak, plan.planned_peak)
    runs = (found.graph.ops[step.op] for step in found.steps if isinstance(step, Run))
    assert sum(op.seconds for op in runs) == pytest.approx(plan.seconds)
    assert max(span.end for span in found.timeline) == pytest.approx(plan.seconds)
    found.save(tmp_path / "again.json")
    assert Analysis.load(tmp_path / "again.json") == found


def test_only_an_untiled_bare_plan_knows_its_plain_graph(plan, tmp_path):
    (tmp_path / "bare.json").write_text(planner.to_json(plan))
    untiled, tiled = map(Analysis.load, (tmp_path / "bare.json", FIXTURES / "plan-v6-tiled.json"))
    assert untiled.at_plain_peak.nbytes == untiled.plain_peak
    assert tiled.plain == saved.NO_GRAPH


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data.pop("budget"), "analysis.budget is missing"),
        (lambda data: data.update(inputs="1x3"), 'analysis.inputs is "1x3": expected a list'),
        (lambda data: data["sweep"][0].update(tiles=1.5), r"sweep\[0\].tiles is 1.5: expected a"),
        (lambda data: data["plain"].update(resident=[999]), "analysis.plain.resident has 999"),
        (lambda data: data["hardware"]["speeds"].update(tiers=[]), "tiers lacks 'disk'"),
        (lambda data: data["hardware"]["speeds"].update(flop_rate=0), "flop_rate is 0: expected"),
    ],
)
def test_a_damaged_analysis_names_the_file_and_the_field(analysis, tmp_path, damage, cause):
    data = json.loads(saved.to_json(analysis))
    damage(data["analysis"])
    (tmp_path / "bad.json").write_text(json.dumps(data))
    with pytest.raises(InputError, match=f"bad.json: .*{cause}"):
        Analysis.load(tmp_path / "bad.json")


def places(value):
    """Each list or object in a JSON value, with each of its keys."""
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


@pytest.mark.parametrize(
    "junk",
    [None, True, -1, 0, 3, 10**400, float("inf"), "x", [], [[]], {}],
    ids=lambda junk: repr(junk)[:6],
)
def test_junk_in_any_field_is_refused_or_else_harmless(junk, tmp_path):
    data, path = (
        json.loads((FIXTURES / "plan-v6-analysis.json").read_text()),
        tmp_path / "junk.json",
    )
    for holder, key in places(data):
        sound, holder[key] = holder[key], junk
        path.write_text(json.dumps(data))
        holder[key] = sound
        try:
            found = Analysis.load(path)
        except InputError:
            continue
        assert all(0 <= span.start <= span.end < float("inf") for span in found.timeline)
        assert found.peaks["memory"].nbytes <= found.planned_peak
        assert min(found.at_plain_peak.nbytes, found.plain_step_seconds, found.disk_peak) >= 0


def test_a_missing_file_and_a_folder_are_named(tmp_path):
    with pytest.raises(InputError, match=r"absent\.json: it cannot be read"):
        Analysis.load(tmp_path / "absent.json")
    with pytest.raises(InputError, match="this is a folder"):
        Analysis.load(tmp_path)
