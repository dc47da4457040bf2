"""`snugfit plan` and `snugfit ops` on .tflite files."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("tflite_micro")

from tflite_files import constant, network, random_array, state, tensor, write

from snugfit.cli import main
from snugfit.embedded.network import Layer
from snugfit.errors import InputError
from snugfit.integrations import tflite
from snugfit.reports import Analysis
from snugfit.reports.html.data import page_data
from snugfit.reports.html.headline import headline

SIDE, WIDE = 16, 8
TRAINING_WORDS = re.compile("(?i)pytorch|offload|stall|gradient|backward|tile")


def conv(x, channels, name):
    rng = np.random.default_rng(channels)
    weights = constant(random_array(rng, (channels, 3, 3, x.shape[-1])))
    bias = constant(random_array(rng, (channels,)) + x.shape[-1])
    options = {"padding": "SAME", "stride_w": 1, "stride_h": 1}
    return Layer(
        "CONV_2D", (x, weights, bias), (tensor((1, SIDE, SIDE, channels), name=name),), options
    )


def layers(name="net"):
    """Wide in the middle, so that streaming saves much."""
    first = conv(tensor((1, SIDE, SIDE, 1)), WIDE, f"{name}/a;fused")
    clamp = Layer("RELU", first.outputs, (tensor(first.outputs[0].shape, name=f"{name}/relu"),))
    second = conv(clamp.outputs[0], WIDE, f"{name}/b")
    third = conv(second.outputs[0], 1, f"{name}/c")
    flat = tensor((1, SIDE**2), name="flat")
    flatten = Layer("RESHAPE", (third.outputs[0], constant(flat.shape)), (flat,))
    softmax = Layer("SOFTMAX", (flat,), (tensor(flat.shape, name="scores"),), {"beta": 1.0})
    return [first, clamp, second, third, flatten, softmax]


def saved(layers, name="net.tflite", **ends):
    Path(name).write_bytes(write(network(layers, **ends)))
    return name


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved(layers())


@pytest.fixture
def run(capfd):
    def run(line):
        return main(line.split()), *capfd.readouterr()

    return run


@pytest.fixture
def summary(run):
    return lambda line: json.loads(run(f"{line} --json")[1])


@pytest.mark.parametrize("budget", ["", "--budget 12KB"])
def test_the_plan_is_the_one_that_is_emitted(run, summary, budget):
    assert run(f"emit net.tflite --output c --name net {budget}")[0] == 0
    arena = int(re.search(r"NET_ARENA_BYTES (\d+)", Path("c/net.h").read_text())[1])
    found = summary(f"plan net.tflite {budget}")
    assert found["ram_bytes"] == found["planned_peak"] == arena
    arrays = re.findall(r"static const float net_\w+\[(\d+)\]", Path("c/net.c").read_text())
    assert (
        found["flash_bytes"] > found["weight_bytes"] == 4 * sum(map(int, arrays)) > 4 * 9 * WIDE**2
    )
    assert found["budget"] == (12000 if budget else None)
    assert found["plain_peak"] >= 2 * 4 * SIDE**2 * WIDE > 12000 >= arena
    assert (found["device"], found["fits_device"], found["ops_recomputed"]) == (
        "cortex-m4",
        True,
        0,
    )
    assert [op for it in found["stages"] for op in it["ops"]] == ["CONV_2D"] * 3 + ["SOFTMAX"]
    assert max(it["ram_bytes"] for it in found["stages"]) <= arena


def test_instructions_are_for_the_core_that_a_device_names(run, summary):
    m4, m55 = (summary(f"plan net.tflite --device cortex-{it}") for it in ("m4", "m55"))
    assert m4["instructions"] == sum(it["instructions"] for it in m4["stages"]) > m4["flops"] / 2
    assert m4["instructions"] != m55["instructions"]
    assert re.search(rf"instructions +{m4['instructions']:,}\n", run("plan net.tflite")[1])
    assert "not cycles" in run("plan net.tflite")[1]

    chip = 'chip = "mcu"\nmemory = "1 MB"\nmemory_rate = "1 GB/s"\ncompute.float32 = "1 GFLOP/s"'
    Path("chip.toml").write_text(chip)
    unknown = summary("plan net.tflite --device chip.toml")
    assert (unknown["instructions"], unknown["flash_bytes"]) == (None, m4["flash_bytes"])
    Path("chip.toml").write_text(f'core = "Cortex-M55"\n{chip}')
    assert summary("plan net.tflite --device chip.toml")["instructions"] == m55["instructions"]
    Path("chip.toml").write_text(f'core = "m0"\n{chip}')
    status, _, error = run("plan net.tflite --device chip.toml")
    assert (status, "cortex-m55" in error) == (1, True)


def test_streams_and_regions_are_shown_and_saved():
    analysis = tflite.plan("net.tflite", stream_input=True, regions=["3 KB", "8 KB"])
    found = analysis.summary()
    assert found["streams"] == [{"name": "input 0", "rows": SIDE, "row_bytes": 4 * SIDE}]
    assert sum(found["region_bytes"]) == found["ram_bytes"]
    assert f"Input 0 streams, in {SIDE} rows of {4 * SIDE} B." in repr(analysis)
    analysis.save("plan.json")
    assert Analysis.load("plan.json") == analysis


def test_all_that_is_shown_is_in_the_words_of_firmware():
    analysis = tflite.plan("net.tflite", sweep=True)
    analysis.save_dot("graph.dot")
    shown = repr(analysis), json.dumps(analysis.summary()), *headline(analysis).values()
    assert not TRAINING_WORDS.search(" ".join([*shown, Path("graph.dot").read_text()]))
    assert re.search(rf"RAM .* {analysis.planned_peak:,} B +128.00 KiB", shown[0])
    assert re.search(rf"flash .* {analysis.summary()['flash_bytes']:,} B +1.00 MiB", shown[0])


def test_a_sweep_trades_time_for_ram_from_the_least_that_works(run, summary):
    sweep = summary("plan net.tflite --budget 9000 --sweep")["sweep"]
    least, times = sweep[0]["budget"], [it["step_seconds"] for it in sweep]
    assert times[0] == max(times) > times[-1]
    assert sweep[0]["ops_recomputed"] > 0 == sweep[-1]["ops_recomputed"]
    assert 9000 in [it["budget"] for it in sweep if it["planned_peak"] <= it["budget"]]
    assert summary("plan net.tflite --budget min")["ram_bytes"] == least
    status, out, _ = run(f"plan net.tflite --budget {least - 1} --json")
    assert (status, json.loads(out)["fits"], json.loads(out)["needed"]) == (1, False, least)


def test_a_device_that_is_too_small_is_said_to_be(run, summary):
    found = summary("plan net.tflite")
    ram, flash = found["ram_bytes"] - 1, found["flash_bytes"]
    Path("chip.toml").write_text(f'version = 1\nbase = "cortex-m4"\nmemory="{ram} B"\nflash="1 KB"')
    for command in "plan", "ops":
        status, out, _ = run(f"{command} net.tflite --device chip.toml")
        assert status == 0
        assert f"needs {ram + 1:,} B of RAM, and there are {ram:,} B" in out
        assert f"needs {flash:,} B of flash, and there are 1,000 B" in out
        assert not summary(f"{command} net.tflite --device chip.toml")["fits_device"]
    assert summary("plan net.tflite --device chip.toml --budget auto")["ram_bytes"] <= ram


def test_the_buffer_map_has_the_offsets_and_a_saved_plan_keeps_them():
    analysis = tflite.plan("net.tflite", budget="12 KB")
    analysis.save("plan.json")
    again = Analysis.load("plan.json")
    assert again == analysis
    blocks = page_data(again)["planned"]["blocks"]["rows"]
    assert [address for *_, address in blocks] == [analysis.offsets[it[0]] for it in blocks]
    assert max(nbytes + address for _, _, nbytes, _, _, address in blocks) == again.planned_peak
    document = json.loads(Path("plan.json").read_text())
    Path("plan.json").write_text(json.dumps(document | {"offsets": [0] * len(again.offsets)}))
    with pytest.raises(InputError, match=r"unsound.*overlaps"):
        Analysis.load("plan.json")


def test_ops_says_what_becomes_of_each(run, summary):
    found = summary("ops net.tflite")
    planned = summary("plan net.tflite")
    assert all(found[size] == planned[size] for size in ("ram_bytes", "flash_bytes"))
    assert found["blockers"] == []
    rows = [re.split(r"\s\s+", line) for line in run("ops net.tflite")[1].splitlines()[3:7]]
    assert rows == [
        ["CONV_2D", "3", "yes", "yes"],
        ["RELU", "1", "yes, with no code", "-"],
        ["RESHAPE", "1", "yes, with no code", "-"],
        ["SOFTMAX", "1", "yes", "no"],
    ]


def test_all_that_blocks_a_model_is_listed_at_once(run, summary):
    x, codes = tensor((1, 4)), constant(np.ones((4, 4), np.int8), scale=1)
    blocked = [
        Layer("FULLY_CONNECTED", (x, codes, None), (tensor((1, 4), name="hybrid"),)),
        Layer("FULLY_CONNECTED", (x, constant(np.eye(4), "float32"), None), (tensor((1, 4)),)),
        *(Layer("Flex\x1b[2J", (x,), (tensor((0, 4), name=name),)) for name in "ab"),
    ]
    found = summary(f"ops {saved(blocked)}")
    assert found["ram_bytes"] is None
    assert not any(it["emitted"] for it in found["ops"])
    assert sorted(it["layers"] for it in found["blockers"]) == [["a", "b"], ["hybrid"]]
    table, (status, _, refusal) = run("ops net.tflite")[1], run("plan net.tflite --html p.html")
    assert "1 of 2" in table
    assert (status, Path("p.html").exists()) == (1, False)
    for text in table, refusal:
        assert "it is hybrid" in text
        assert r"Flex\x1b[2J" in text


def odd_models():
    x, total = tensor((3,)), state((3,))
    yield {"layers": [], "inputs": [x], "outputs": [x]}
    yield {"layers": [Layer("SHAPE", (x,), (tensor((1,), "int32"),), {"out_type": "INT32"})]}
    reading = Layer("READ_VARIABLE", (total,), (tensor((3,)),))
    yield {"layers": [reading, Layer("ASSIGN_VARIABLE", (x,), (total,))]}
    yield {"layers": layers("</script>\x1b" + "/" * 1000)}


@pytest.mark.parametrize("model", list(odd_models()))
def test_odd_models_are_shown_drawn_and_opened_again(run, model):
    saved(name="odd", **model)  # known by its content
    status, out, _ = run("plan odd --sweep --dot g.dot --save p.json --html p.html")
    assert (status, out) == run("plan p.json")[:2]
    assert status == 0 == run("ops odd")[0]
    assert "\x1b" not in out


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("plan net.tflite --input 1x3 --measure", "takes no --input or --measure"),
        ("plan net.tflite --disk-budget 0", "takes no --disk-budget"),
        ("ops net.tflite --dtype bf16", "takes no --dtype"),
        ("plan net.tflite --device cpu", "cpu is not a microcontroller"),
        ("ops net.tflite --device h100", "h100 is not a microcontroller"),
        ("plan net.tflite --save net.tflite", "one of the inputs"),
        ("plan missing.TFLITE", "cannot read missing.TFLITE"),
    ],
)
def test_what_makes_no_sense_is_refused_by_name(run, line, cause):
    status, out, error = run(line)
    assert (status, out) == (1, "")
    assert cause in error


def test_no_command_needs_torch():
    script = """if True:
        import sys
        sys.modules["torch"] = None
        from snugfit.cli import main
        lines = "ops net.tflite", "plan net.tflite --save p.json", "plan p.json --html p.html"
        sys.exit(any(main(line.split()) for line in lines))
    """
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)
