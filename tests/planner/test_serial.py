import json
import subprocess
import sys
from pathlib import Path

import pytest
from graphs import device, training_graph

from snugfit.planner import PlanError, check, from_json, least_plan, to_json


@pytest.fixture(scope="module")
def plan():
    return least_plan(training_graph(3, 12), device(), effort=0)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_plan_comes_back_as_it_was(plan, encoding):
    assert from_json(to_json(plan).encode(encoding)) == plan


def test_a_plan_saved_in_version_1_still_opens():
    plan = from_json(Path(__file__).with_name("plan-v1.json").read_bytes())
    assert (plan.planned_peak, plan.bytes_offloaded, plan.ops_recomputed) == (37, 9, 1)


def test_a_tiled_plan_saved_in_version_2_opens_and_its_blocks_count_against_the_disk():
    plan = from_json(Path(__file__).with_name("plan-v2.json").read_bytes())
    assert (plan.tiles, plan.disk_peak, plan.plain_peak) == (43, 263386112, 1069678336)
    with pytest.raises(PlanError, match="in 'disk'"):
        check(plan, plan.planned_peak, {"disk": plan.disk_peak - 1})


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data.update(version=3), "upgrade snugfit"),
        (lambda data: data.pop("format"), "not a plan"),
        (lambda data: data.update(seconds=None), "damaged"),
        (lambda data: data.pop("graph"), "damaged"),
        (lambda data: data["steps"][0].update(do="fly"), "damaged"),
        (lambda data: data["steps"].pop(0), "not there"),
        (lambda data: data.update(planned_peak=1), "claims"),
    ],
)
def test_a_damaged_plan_is_refused(plan, damage, cause):
    data = json.loads(to_json(plan))
    damage(data)
    with pytest.raises(ValueError, match=cause):
        from_json(json.dumps(data))


def test_the_planner_starts_without_torch():
    code = "import sys, snugfit.planner.serial; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
