import json
import re
from pathlib import Path

import pytest

from snugfit.cost import Chip, Cluster, Link, Tier
from snugfit.cost.catalog import presets, virtual
from snugfit.cost.hardware import Hardware
from snugfit.cost.records import field_names, field_shapes, fields_to_data
from snugfit.cost.schema import Checker
from snugfit.cost.typical import FAMILIES, TYPICAL
from snugfit.errors import InputError
from snugfit.graph import Op
from snugfit.reports.priced_plan import PricedPlan
from snugfit.units import GiB, MiB, parse_flop_rate, parse_rate, parse_seconds

FIXTURE = Path(__file__).with_name("device-v1.toml")
DOCS = Path(__file__).parents[2] / "docs" / "devices.md"


@pytest.fixture
def load(tmp_path):
    def load(text, name="mine.toml"):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return virtual(tmp_path / name)

    return load


def test_a_file_in_version_1_gives_what_kernels_reach():
    found = virtual(FIXTURE)
    assert (found.name, found.chip, found.memory) == ("lab", Chip.GPU, 40 * GiB)
    speeds = found.speeds
    assert (speeds.flop_rate, speeds.memory_rate, speeds.launch) == (10e12, 1.125e12, 4e-6)
    assert speeds.tiers == (
        Tier("host", 128 * GiB, 25e9, 25e9, 10e-6),
        Tier("disk", 2 * 10**12, write_rate=3e9, read_rate=6e9, latency=1e-4),
    )
    assert speeds.slowdown == {**TYPICAL[Chip.GPU].slowdown, "batch norm": 2.5}
    assert speeds.most_elements == 2**31 - 1
    assert found.cluster == Cluster(2, 4, Link(240e9, 5e-6), Link(50e9, 20e-6))


@pytest.mark.parametrize(("precision", "seconds"), [("bfloat16", 2), ("float32", 30), ("tf32", 30)])
def test_a_precision_has_its_own_rate_or_else_that_of_float32(precision, seconds):
    op = Op("mm", flops=300 * 10**12, precision=precision)
    assert virtual(FIXTURE).speeds.seconds(op) == pytest.approx(seconds + 4e-6)


def test_presets_have_sources_and_the_tiers_of_their_kind():
    found = presets()
    assert set(found) == {
        *("t4", "v100", "a100", "h100", "h200", "rtx4090"),
        *("tpu-v4", "tpu-v5e", "cortex-m4", "cortex-m7", "cortex-m55"),
    }
    for name, hardware in found.items():
        is_small = hardware.chip is Chip.MCU
        assert (hardware.name, hardware.virtual, hardware.cluster) == (name, True, None)
        assert [tier.name for tier in hardware.speeds.tiers] == ([] if is_small else ["host"])
        assert bool(hardware.flash) == is_small
        assert hardware.core == (name if is_small else None)
        assert re.fullmatch(r".+: https://\S+", hardware.sources[0])
        assert f"`{name}`" in DOCS.read_text(encoding="utf-8")
    assert found["h100"].memory == (81_559 - 500) * MiB


def test_the_examples_in_the_docs_open(load):
    examples = re.findall(r"```toml\n(.*?)```", DOCS.read_text(encoding="utf-8"), re.DOTALL)
    assert len(examples) >= 2
    assert all(load(example).memory for example in examples)


def test_a_file_can_name_every_family_that_capture_gives():
    from snugfit.capture import families

    backward = {f"{family} backward" for family in families._SLOWER_BACKWARD}
    assert {families.POINTWISE, *families._BY_NAME, *backward} <= set(FAMILIES)
    assert all(set(row.slowdown) <= set(FAMILIES) for row in TYPICAL.values())


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        ("H100", "h100"),
        ("RTX 4090", "rtx4090"),
        (" tpu_V5e ", "tpu-v5e"),
        ("CortexM4", "cortex-m4"),
    ],
)
def test_a_name_is_taken_as_people_type_it(typed, name):
    assert virtual(typed).name == name


@pytest.mark.parametrize(
    ("typed", "advice"),
    [
        ("h1000", r"did you mean h100\?"),
        ("NVIDIA A100", r"did you mean a100\?"),
        ("tpu", r"did you mean tpu-v4 or tpu-v5e\?"),
        ("cdua", r"did you mean cuda\?"),
        ("cppu", "did you mean cpu"),
        ("cuda:0", "a real device"),
        ("", "the presets are a100, "),
        ("x" * 5000, "there is no device"),
        ("a\0b", "neither"),
        ("absent.toml", "absent.toml: it cannot be read"),
    ],
    ids=lambda text: repr(text[:16]),
)
def test_an_unknown_name_suggests_near_ones(typed, advice):
    with pytest.raises(InputError, match=advice):
        virtual(typed)


def test_a_file_changes_only_what_it_sets_in_its_base(load):
    base = virtual("h100")
    found = load(
        'base = "H100"\nmemory = "40 GiB"\nhost.rate = "80 Gb/s"\ncluster.devices_per_host = 8'
    )
    assert (found.name, found.memory, found.sources) == ("mine", 40 * GiB, base.sources)
    assert found.description == f"based on {base.description}"
    assert found.speeds.flop_rates == base.speeds.flop_rates
    assert found.speeds.tiers == (Tier("host", 256 * GiB, 10e9, 10e9, 10e-6),)
    assert found.cluster == Cluster(1, 8, Link(360e9, 5e-6), None)


def test_a_base_is_found_beside_the_file_and_its_tables_can_go(load):
    load(FIXTURE.read_text(), "lab.toml")
    found = load(
        'base = "lab.toml"\nhost = false\ncluster = false\n'
        'disk.rate = "1 GB/s"\nefficiency.compute = "25%"'
    )
    assert (found.name, found.cluster, found.speeds.flop_rate) == ("mine", None, 5e12)
    assert found.speeds.tiers == (Tier("disk", 2 * 10**12, 1e9, 1e9, 1e-4),)


def test_a_cycle_of_bases_is_refused(load, tmp_path):
    (tmp_path / "other.toml").write_text('base = "./mine.toml"')
    with pytest.raises(InputError, match=r"mine\.toml: base: .*other\.toml: .* cycle"):
        load('base = "other.toml"')


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le"])
def test_a_file_saved_on_windows_opens(load, encoding):
    assert load(FIXTURE.read_text().replace("\n", "\r\n").encode(encoding)) == virtual(FIXTURE)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("version = 2\nnovelty = 1", "version 2, .* upgrade snugfit"),
        ("version = 0", "version: expected a whole number"),
        ('memroy = "8 GiB"', 'unknown key "memroy"; did you mean memory'),
        ('compute.bf16 = "8 TFLOP/s"', 'compute: unknown key "bf16"; did you mean bfloat16'),
        ("slowdown.convolutoin = 2", "did you mean convolution"),
        ('chip = "npu"', "chip is \"npu\": expected 'cpu', 'gpu'"),
        ("memory = 80", "memory is 80: expected a number and its unit"),
        ('memory = "80"', "expected a number and its unit"),
        ("memory = true", "memory is true: expected a number"),
        ('memory = "0 GiB"', "expected more than zero"),
        ('memory = "-8 GiB"', "expected a positive number"),
        ('memory = "8e99 GiB"', "too large"),
        ('memory = "80 Gb"', "stands for bits"),
        ('memory = "81,559 MiB"', "comma"),
        ("memory_rate = nan", "memory_rate is NaN: expected a number and its unit"),
        ('memory_rate = "inf GB/s"', "expected a positive number"),
        ('memory_rate = "900 GB"', "expected a unit of bytes or bits a second"),
        ('host.rate = "25 gb/s"', r"host.rate .* could mean GB/s \(bytes\) or Gb/s \(bits\)"),
        ('launch = "5 m"', "expected a unit of time"),
        ('compute.float32 = "67 GB/s"', "compute.float32 .*: expected a unit such as"),
        ("efficiency.compute = 70", "efficiency.compute is 70: expected a share"),
        ("efficiency.memory = nan", "expected a share"),
        ("efficiency.memory = true", "expected a share"),
        ("slowdown.gelu = inf", "slowdown.gelu is Infinity: expected a finite number"),
        ("slowdown.gelu = 0", "slowdown.gelu is 0: expected 0.001 or more"),
        ("cluster.hosts = 0", "cluster.hosts is 0: expected 1 or more"),
        ("cluster.hosts = 1025", "cluster has 1,025 devices: expected at most 1,024"),
        ("cluster.hosts = 2.5", "expected a whole number"),
        ("cluster.hosts = 2", "cluster.between_hosts.rate is missing: expected a rate"),
        ('disk.rate = "1 GB/s"', "disk.capacity is missing: expected a size"),
        ("host = true", "host is true: expected keys and values"),
        ('sources = "a page"', "sources is .*: expected a list"),
        ('name = "\\u001b[2J"', "no control characters"),
        ("memory = \u201c80 GiB\u201d", "line 2.* curly quotes"),
        ('memory =\u00a0"80 GiB"', "no-break space"),
        ("memory = 80 GiB", "put the value in quotes"),
        ("efficiency.compute = 0,7", "decimals with a point"),
        ("host = False", "lower case"),
        ("sources = " + "[" * 5000, "nested too deeply"),
    ],
    ids=lambda text: repr(text[:24]),
)
def test_a_bad_value_names_the_file_the_field_and_what_was_expected(load, line, cause):
    with pytest.raises(InputError, match=f"mine.toml: .*{cause}"):
        load(f'base = "h100"\n{line}\n')


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "chip is missing"),
        (b'chip = "mcu"\nmemory = "1 MiB"\nmemory_rate = "1 GB/s"', "compute.float32 is missing"),
        (b'base = "h10"', "base: there is no device 'h10' .did you mean h100"),
        (b'base = "C:\\Users\\lab.toml"', "forward slashes"),
        (b'base = "h100"\nlaunch = "5 \xb5s"', "line 2 is not UTF-8"),
        (b"#" * 2 * MiB, "too large to be a device file"),
    ],
    ids=lambda text: repr(text[:16]),
)
def test_a_file_that_cannot_be_used_says_why(load, content, cause):
    with pytest.raises(InputError, match=f"mine.toml: .*{cause}"):
        load(content)


def test_a_folder_is_no_device(tmp_path):
    with pytest.raises(InputError, match="this is a folder"):
        virtual(tmp_path)


@pytest.mark.parametrize(
    ("parse", "text", "amount"),
    [
        (parse_rate, "3.35TB/s", 3.35e12),
        (parse_rate, "1200 GBps", 1.2e12),
        (parse_rate, "800 GiB/sec", 800 * GiB),
        (parse_rate, "400 Gb/s", 50e9),
        (parse_rate, "100 Gbps", 12.5e9),
        (parse_rate, "8 gbit/s", 1e9),
        (parse_flop_rate, "989\N{NARROW NO-BREAK SPACE}TFLOP/s", 989e12),
        (parse_flop_rate, "67 teraFLOPS", 67e12),
        (parse_flop_rate, "624 TOPS", 624e12),
        (parse_flop_rate, "1.5e9 FLOPs", 1.5e9),
        (parse_seconds, "5 \N{MICRO SIGN}s", 5e-6),
        (parse_seconds, "2e-3 s", 2e-3),
        (parse_seconds, "0 ns", 0),
    ],
)
def test_units_as_data_sheets_print_them(parse, text, amount):
    assert parse(text) == pytest.approx(amount)


def hardware_to_dict(hardware):
    return fields_to_data(hardware, field_names(Hardware))


def hardware_from_dict(data):
    return Checker(field_shapes(PricedPlan)["hardware"])(data)


def test_hardware_comes_back_from_json_as_it_was():
    for hardware in virtual(FIXTURE), *presets().values():
        assert hardware_from_dict(json.loads(json.dumps(hardware_to_dict(hardware)))) == hardware


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data.pop("memory"), "memory is missing"),
        (lambda data: data["speeds"]["tiers"][0].update(read_rate=0), r"tiers\[0\].read_rate is 0"),
        (lambda data: data["speeds"]["flop_rates"].update(tf32=-1), "flop_rates.tf32 is -1"),
        (lambda data: data.update(cluster=3), "cluster is 3: expected keys and values"),
    ],
)
def test_damaged_hardware_names_the_field(damage, cause):
    data = hardware_to_dict(virtual("a100"))
    damage(data)
    with pytest.raises(InputError, match=cause):
        hardware_from_dict(data)
