"""`snugfit emit`, as a firmware engineer meets it."""

import gzip
import re
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from firmware import STRICT, reference, run
from product_layers import activations, conv, dense, reduction
from programs import program
from random_networks import add, like
from tflite_files import constant, network, state, tensor, write

from snugfit import Analysis
from snugfit.cli import main
from snugfit.embedded import Layer, emit, pipeline
from snugfit.embedded.idx import from_idx, to_idx
from snugfit.embedded.kernels import LOWERINGS

ROOT = Path(__file__).parents[2]


def classifier(dtype="int8"):
    rng = np.random.default_rng(0)
    x = replace(activations(rng, (1, 12, 10, 2), dtype, zero=-3), name="picture")
    layers = [conv(rng, x, 16, (3, 3), zero=0, gain=3)]
    layers.append(conv(rng, *layers[-1].outputs, 8, (3, 3), zero=0, gain=3))
    layers.append(reduction(rng, "MEAN", *layers[-1].outputs, [1, 2]))
    layers.append(dense(rng, *layers[-1].outputs, 4, zero=0, gain=3))
    return network(layers)


def accumulator():
    rng, x = np.random.default_rng(0), tensor((2, 3))
    total = state((2, 3), initial=np.arange(6).reshape(2, 3))
    read = Layer("READ_VARIABLE", (total,), (tensor((2, 3)),))
    summed = add(rng, *read.outputs, x)
    layers = [read, summed, Layer("ASSIGN_VARIABLE", summed.outputs, (total,))]
    return network(layers, outputs=[*summed.outputs, x])


@pytest.fixture
def snugfit(tmp_path, monkeypatch, capsys):
    """Emits into the folder `out`, and returns all that the command printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(pipeline, "_PASSES", dict(pipeline._PASSES))
    lowerings = dict(LOWERINGS)

    def call(model, *options, name="net", fails=False):
        Path("model.tflite").write_bytes(write(model))
        before = {it: it.is_file() and it.read_bytes() for it in tmp_path.rglob("*")}
        status = main(["emit", "model.tflite", "--output", "out", "--name", name, *options])
        printed = "".join(capsys.readouterr())
        assert status == fails, printed
        if fails:
            assert {it: it.is_file() and it.read_bytes() for it in tmp_path.rglob("*")} == before
        return printed

    yield call
    LOWERINGS.clear()
    LOWERINGS.update(lowerings)


def defined(name):
    return re.search(rf"#define {name} (.*)", Path("out/net.h").read_text())[1]


def self_test(*flags, compiler="gcc"):
    sources = sorted(Path("out").glob("*.c"))
    run(".", program(compiler), *(flags or STRICT), *sources, "-lm", "-o", "test")
    return subprocess.run(["./test"], capture_output=True, text=True)


def vectors(side, count=1):
    return [from_idx(Path(f"out/net_idx/{side}{at}.idx").read_bytes()) for at in range(count)]


def test_the_header_states_shapes_and_quantisation(snugfit):
    printed = snugfit(model := classifier())
    assert sorted(it.name for it in Path("out").iterdir()) == ["net.c", "net.h"]
    assert f"{int(defined('NET_ARENA_BYTES')):,} bytes of arena" in printed
    assert defined("NET_INPUT0_SHAPE") == "{1, 12, 10, 2}"
    assert (defined("NET_INPUT0_TYPE"), defined("NET_INPUT0_BYTES")) == ("int8_t", "240")
    assert defined("NET_INPUT0_ZERO_POINT") == "(-3)"
    assert np.float32(defined("NET_OUTPUT0_SCALE")[:-1]) == model.outputs[0].quantization.scales[0]


@pytest.mark.parametrize("level", ["-O0", "-O2"])
def test_the_object_has_no_writable_data_no_library_and_small_frames(snugfit, level):
    snugfit(classifier(), "--budget", "min")
    run("out", program("gcc"), *STRICT, level, "-fstack-usage", "-c", "net.c")
    symbols = [line.split()[-2:] for line in run("out", "nm", "net.o").decode().splitlines()]
    assert {name for kind, name in symbols if kind == "T"} == {"net_input", "net_output", "net_run"}
    assert {kind for kind, _ in symbols} <= set("TtrU")
    allowed = {"memcpy", "memmove", "memset", "_GLOBAL_OFFSET_TABLE_", "__stack_chk_fail"}
    assert {name for kind, name in symbols if kind == "U"} <= allowed
    frames = [line.split("\t") for line in Path("out/net.su").read_text().splitlines()]
    assert all(int(nbytes) <= 512 and kind != "dynamic" for _, nbytes, kind in frames)


@pytest.mark.parametrize(
    ("model", "options", "compiler"),
    [
        (classifier(), ["--separate-weights"], "g++"),
        (classifier("float32"), ["--caller-buffers", "--budget", "min"], "gcc"),
        (accumulator(), [], "gcc"),
        (accumulator(), ["--caller-buffers", "--separate-weights"], "g++"),
    ],
)
def test_the_self_test_passes_with_tflite_micros_outputs(snugfit, model, options, compiler):
    snugfit(model, "--self-test", "--idx-vectors", *options)
    flags = ("-std=c++11", *STRICT[1:]) if compiler == "g++" else STRICT
    assert self_test(*flags, compiler=compiler).stdout == "net: passed 3 runs\n"
    expected = reference(write(model), list(zip(*vectors("input"), strict=True)))
    for ours, theirs in zip(
        vectors("output", len(model.outputs)), zip(*expected, strict=True), strict=True
    ):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)
        assert len({it.tobytes() for it in ours}) == 3


def test_the_self_test_fails_when_a_layer_is_left_out(snugfit):
    snugfit(classifier(), "--self-test")
    source = Path("out/net.c")
    source.write_text(
        source.read_text().replace("net_layer2_start(arena);", "(void)net_layer2_start;")
    )
    done = self_test()
    assert (done.returncode, done.stdout[:11]) == (1, "net: FAILED")


def test_the_self_test_does_not_take_a_number_for_infinity(snugfit):
    x, y = tensor((2,)), tensor((2,))
    snugfit(network([Layer("MAXIMUM", (x, constant([np.inf] * 2)), (y,))]), "--self-test")
    source = Path("out/net.c")
    source.write_text(source.read_text().replace("INFINITY, INFINITY", "1.0f, 1.0f"))
    assert self_test().returncode == 1


def test_flash_counts_the_first_values_of_state(snugfit):
    printed = snugfit(accumulator())
    arrays = re.findall(r"^static const float \w+\[(\d+)\]", Path("out/net.c").read_text(), re.M)
    assert "6" in arrays
    assert re.search(rf"flash +{4 * sum(map(int, arrays))} bytes", printed)


def test_files_from_other_options_are_kept_and_named(snugfit):
    assert "warning" not in snugfit(classifier(), "--separate-weights", "--budget", "0x2000")
    assert "still has net_weights.c, net_weights.h from an earlier run" in snugfit(classifier())
    assert Path("out/net_weights.c").exists()


def test_the_callers_buffers_are_not_in_the_arena(snugfit):
    snugfit(classifier())
    inside = int(defined("NET_ARENA_BYTES"))
    snugfit(classifier(), "--caller-buffers")
    assert int(defined("NET_ARENA_BYTES")) < inside - 200
    assert "(void *arena, const int8_t *input0, int8_t *output0);" in Path("out/net.h").read_text()


def test_two_models_link_into_one_program_and_emitting_is_repeatable(snugfit):
    snugfit(classifier(), "--separate-weights", name="other")
    snugfit(classifier(), "--self-test", "--separate-weights")
    assert self_test().returncode == 0
    emitted = emit("model.tflite", "again", "net", self_test=True, separate_weights=True)
    assert emitted.arena_bytes == int(defined("NET_ARENA_BYTES"))
    assert all(it.read_bytes() == Path("out", it.name).read_bytes() for it in emitted.files)


def test_names_stay_inside_their_comments(snugfit):
    names = "*/ int broken; /*", "a??/\n#error b\\", "\N{SNOWMAN}\x1b[2J$in0 {x} %s", "../../x/*"
    x, weights, y, z = (tensor((2, 2), name=name) for name in names)
    weights = replace(weights, data=np.float32([[1, np.inf], [np.nan, -1e-45]]))
    layers = [Layer("ADD", (x, weights), (y,)), Layer("MUL", (y, weights), (z,))]
    snugfit(network(layers, outputs=[y, z]), "--self-test", "--idx-weights")
    assert self_test().returncode == 0
    assert Path("out/net.c").read_text().isascii()
    assert [it.name for it in Path("out/net_idx").iterdir()] == ["weight0_a_error_b_.idx"]


def test_idx_is_as_mnist_has_it(snugfit):
    assert to_idx(np.int16([[1, -2, 3]])).hex() == "00000b02" + "0000000100000003" + "0001fffe0003"
    assert from_idx(bytes.fromhex("00000d01" + "00000001" + "3fc00000")).tolist() == [1.5]
    snugfit(model := classifier(), "--idx-weights")
    stored = [from_idx(it.read_bytes()) for it in sorted(Path("out/net_idx").iterdir())]
    constants = [it.data for layer in model.layers for it in layer.operands[1:]]
    for ours, theirs in zip(stored, constants, strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


def test_test_inputs_come_from_npy_or_idx_files(snugfit):
    given = np.random.default_rng(0).integers(-128, 128, (2, 12, 10, 2))
    np.save("two.npy", np.asfortranarray(given))
    Path("one.idx").write_bytes(to_idx(given[1].astype(np.int8)))
    for file, runs in ("two.npy", given), ("one.idx", given[1:]):
        snugfit(classifier(), "--idx-vectors", "--test-inputs", file)
        np.testing.assert_array_equal(vectors("input")[0][:, 0], runs)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (to_idx(np.zeros((10, 12, 2), np.int8)), "shape (10, 12, 2) is not that of runs of 1x12"),
        (to_idx(np.full((12, 10, 2), 200, np.uint8)), "not all int8"),
        (to_idx(np.full((12, 10, 2), np.nan, np.float32)), "not all int8"),
        (to_idx(np.zeros((12, 10, 2), np.int8))[:-1], "239 bytes of data"),
        (bytes.fromhex("00000902ffffffffffffffff"), "0 bytes of data"),
        (gzip.compress(b"1"), "unpack it"),
        (b"\x93NUMPY\x01", "NumPy cannot read it"),
        (b"\x93NUMPY\x01\x00\x0a\x00{'descr':\n", "NumPy cannot read it"),
    ],
    ids=range(8),
)
def test_bad_test_inputs_are_named(snugfit, content, message):
    Path("x").write_bytes(content)
    assert message in snugfit(classifier(), "--self-test", "--test-inputs", "x", fails=True)


def test_test_vectors_need_a_compiler(snugfit, monkeypatch):
    monkeypatch.setenv("HOSTCC", "no-such-cc")
    assert "'no-such-cc' was not found" in snugfit(classifier(), "--self-test", fails=True)


def test_a_budget_that_is_too_small_gives_one_that_works_and_leaves_the_old_files(snugfit):
    snugfit(classifier())
    printed = snugfit(classifier(), "--budget", "300", fails=True)
    least = re.search(r"least that works is (\d+) bytes", printed)[1]
    assert "computes some pixels twice" in snugfit(classifier(), "--budget", least)
    assert defined("NET_ARENA_BYTES") == least
    snugfit(classifier(), "--budget", str(int(least) - 1), fails=True)


def with_strangers():
    x = tensor((1, 4, 3), name="x")
    ops = "TANH", "UNIQUE", "MyOp\x1b", "UNIQUE", "LOGISTIC"
    tensors = [x, *(like(x, x.shape, f"after{at}") for at in range(5))]
    tensors[-1] = like(x, (5,), "misshapen")
    return network([Layer(op, (tensors[at],), (tensors[at + 1],)) for at, op in enumerate(ops)])


def test_all_unsupported_ops_are_listed_at_once_unless_they_are_pruned(snugfit):
    printed = snugfit(with_strangers(), fails=True)
    assert "UNIQUE: snugfit has no kernel for it (2 layers, first at 'after1')" in printed
    assert "MyOp\\x1b: " in printed
    assert "LOGISTIC: its output has the shape (5,)" in printed
    snugfit(with_strangers(), "--outputs", "after0")
    assert "/* after0 */" in Path("out/net.h").read_text()


@pytest.mark.parametrize(
    "name", ["", "2fast", "my-net", "../net", "a b", "math", "n\u00e9t", "a\n"]
)
def test_a_name_has_to_be_one_in_c(snugfit, name):
    assert "the name" in snugfit(classifier(), name=name, fails=True)


def test_a_place_that_cannot_be_written_loses_nothing(snugfit):
    Path("out").write_text("mine")
    assert "is a file" in snugfit(classifier(), fails=True)
    Path("out").unlink()
    Path("out/net.c").mkdir(parents=True)
    assert "is a folder" in snugfit(classifier(), fails=True)


def test_the_manuals_plugin_adds_a_kernel_that_streams_and_a_pass(snugfit):
    manual = (ROOT / "docs/extending.md").read_text()
    blocks = re.findall(r"```(\w+)\n(.*?)```", manual, re.DOTALL)
    Path("settings").mkdir()
    Path("settings/mine.py").write_text("\n".join(it for kind, it in blocks if kind == "python"))
    Path("settings/emit.toml").write_text(next(it for kind, it in blocks if kind == "toml"))
    rng, x = np.random.default_rng(0), tensor((1, 20, 6, 1))
    wide = conv(rng, x, 16, (3, 3))
    square = Layer("SQUARE", wide.outputs, (tensor((1, 20, 6, 16)),))
    mean = reduction(rng, "MEAN", *square.outputs, [1, 2])
    last = Layer("SOFTMAX", mean.outputs, (tensor((1, 16)),), {"beta": 1.0})
    options = "--config", "settings/emit.toml", "--self-test", "--idx-vectors"
    snugfit(network([wide, square, mean, last]), *options)
    assert int(defined("NET_ARENA_BYTES")) < square.outputs[0].nbytes / 5
    assert self_test().returncode == 0
    inputs = [[it] for it in vectors("input")[0]]
    logits = reference(write(network([wide, square, mean])), inputs)
    np.testing.assert_allclose(vectors("output")[0], np.concatenate(logits), atol=1e-5)


def test_a_config_sets_options_and_the_command_line_overrides_it(snugfit):
    text = 'passes = []\r\noutputs = 3\r\nseparate_weights = true\r\nbudget = "1 KB"\r\n'
    Path("c.toml").write_text(text, encoding="utf-8-sig")
    assert "budget of 1000 bytes" in snugfit(classifier(), "--config", "c.toml", fails=True)
    snugfit(classifier(), "--config", "c.toml", "--budget", "9KiB", "--no-separate-weights")
    assert defined("NET_OUTPUT0_SHAPE") == "{1, 12, 10, 16}"
    assert "for (t = 0" not in Path("out/net.c").read_text()
    assert not Path("out/net_weights.c").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('pases = ["prune"]', "did you mean passes"),
        ('passes = ["prune", "stream"]', "no pass 'stream'; there are prune, "),
        ("self_test = True", "lower case"),
        ('self_test = "yes"', "true or false"),
        ('budget = "32K"', "KiB or KB"),
        ("budget = -1", "expected a number of bytes"),
        ("version = 2", "upgrade snugfit"),
        ('plugins = ["absent.py"]', "there is no file"),
        ('plugins = "broken.py"', "broken.py, line 2: ZeroDivisionError"),
        ('test_inputs = "x.npy"', "ask for one of them"),
    ],
)
def test_a_bad_config_is_explained(snugfit, text, message):
    Path("c.toml").write_text(text)
    Path("broken.py").write_text("\n1 / 0\n")
    assert message in snugfit(classifier(), "--config", "c.toml", fails=True)


def test_the_graph_after_each_pass_is_saved_and_drawn(snugfit):
    model = classifier()
    spare = Layer(
        "GATHER", (model.inputs[0], constant([0])), (like(*model.inputs, (1, 12, 10, 2)),)
    )
    snugfit(replace(model, layers=(spare, *model.layers)), "--graphs", "graphs")
    files = sorted(Path("graphs").glob("*.json"))
    assert [it.stem[2:] for it in files] == ["read", *pipeline.DEFAULT_PASSES]
    peaks = [Analysis.load(it).planned_peak for it in files]
    assert peaks[0] >= peaks[-3] > peaks[-2] > peaks[-1] == int(defined("NET_ARENA_BYTES"))
    drawn = [run(".", program("dot"), "-Tplain", it.with_suffix(".dot")) for it in files[:2]]
    assert [b"GATHER" in it for it in drawn] == [True, False]
