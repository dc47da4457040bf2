"""Inputs and outputs that are larger than the budget, with the planner's own choices."""

import copy
import re

import numpy as np
import pytest
import torch
from devices import room_of
from tiles import assert_close, close_when_fitted
from torch import nn
from twins import assert_same, state_of

import snugfit
from snugfit.units import MiB

pytestmark = pytest.mark.any_device
SHAPE = 1, 3, 700, 900  # 14 MiB of float64
BUDGET = room_of("12MiB")


class Source:
    def __init__(self, tensor):
        self._tensor, self.shape, self.dtype = tensor, tensor.shape, tensor.dtype
        self.boxes = []

    def read(self, box):
        self.boxes.append(box)
        return self._tensor[box]


def memmap(x, folder, dtype=None):
    array = np.lib.format.open_memmap(
        folder / "x.npy", "w+", dtype or x.cpu().numpy().dtype, (*x.shape,)
    )
    array[:] = x.cpu().numpy()
    return array


def zarr_array(x, folder):
    zarr = pytest.importorskip("zarr")
    return zarr.create_array(folder / "x.zarr", data=x.cpu().numpy(), chunks=(1, 3, 128, 256))


KINDS = {
    "protocol": lambda x, folder: Source(x),
    "memmap": memmap,
    "big-endian memmap": lambda x, folder: memmap(x, folder, ">f8"),
    "zarr": zarr_array,
}


def dense():
    layers = nn.Conv2d(3, 2, 3, padding=1), nn.BatchNorm2d(2), nn.ReLU(), nn.Conv2d(2, 3, 3, 1, 1)
    return nn.Sequential(*layers).double()


def classifier():
    return nn.Sequential(*dense(), nn.AdaptiveAvgPool2d(1), nn.Flatten())


def picture():
    return torch.randn(SHAPE, dtype=torch.float64)


@pytest.mark.parametrize("kind", KINDS)
def test_a_source_trains_like_its_tensor(kind, tmp_path):
    def program(fit):
        model, x = classifier(), picture()
        is_fitted = "forward" in vars(fit(model))
        output = model(KINDS[kind](x, tmp_path) if is_fitted else x)
        output.square().sum().backward()
        return output, state_of(model)

    report = close_when_fitted(program, BUDGET)
    assert report.tiles > 1
    assert report.measured_peak <= BUDGET


def test_a_small_source_is_read_whole_and_gives_plain_pytorchs_bits():
    model, x = classifier(), picture()[..., :30, :30].contiguous()
    want, source = model(x), Source(x)
    assert_same(snugfit.fit(model, BUDGET)(source), want)
    assert len(source.boxes) == 1
    snugfit.release(model)


@pytest.mark.parametrize("kind", ["memmap", "zarr"])
@pytest.mark.parametrize("disk_budget", [None, 0])
def test_an_output_larger_than_the_budget_is_written_with_no_seams(kind, disk_budget, tmp_path):
    model, x = dense().eval(), picture()
    array = KINDS[kind](torch.zeros_like(x), tmp_path)
    with torch.no_grad():
        want = model(x).softmax(1)
        output = snugfit.fit(model, BUDGET, disk_budget=disk_budget)(source := Source(x))
        snugfit.write(output.softmax(1), array)
    assert_close(torch.from_numpy(np.array(array[:])), want.cpu())
    assert max(x[box].nbytes for box in source.boxes) < 3 * MiB
    snugfit.release(model)


def test_write_takes_an_ordinary_tensor_and_checks_the_shape(tmp_path):
    array = memmap(torch.zeros(3, 4), tmp_path)
    snugfit.write(torch.ones(3, 4, dtype=torch.bfloat16), array)
    with pytest.raises(ValueError, match=r"shape \(3, 4\), and the output \(4, 3\)"):
        snugfit.write(torch.zeros(4, 3), array)
    assert (array == 1).all()
    array.flags.writeable = False
    with pytest.raises(RuntimeError, match=r"writing the box \[0:3, 0:4\].*read-only"):
        snugfit.write(torch.zeros(3, 4), array)


def unplugged(part):
    raise OSError("the scanner is gone")


@pytest.mark.slow
@pytest.mark.parametrize("in_backward", [False, True])
@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (unplugged, "the scanner is gone"),
        (lambda part: part[..., 1:], "returned shape"),
        (lambda part: part.float(), "torch.float32"),
    ],
)
def test_a_faulty_source_names_its_box_and_changes_nothing(fault, words, in_backward):
    class Faulty(Source):
        armed, failed_at = False, None

        def read(self, box):
            if not (self.armed and box[2].start > 300):
                return super().read(box)
            self.failed_at = self.failed_at or box
            return fault(super().read(box))

    model, source = classifier(), Faulty(picture())
    twin = copy.deepcopy(model)
    snugfit.fit(model, BUDGET, disk_budget=0)

    def step():
        source.armed = not in_backward
        loss = model(source).sum()
        source.armed = True
        loss.backward()

    with pytest.raises(RuntimeError, match=re.escape(words)) as caught:
        step()
    assert ", ".join(f"{s.start}:{s.stop}" for s in source.failed_at) in str(caught.value)
    assert_same(state_of(model), state_of(twin))
    model(Source(source._tensor)).sum().backward()
    twin(source._tensor).sum().backward()
    assert_close(state_of(model), state_of(twin))
    snugfit.release(model)


def test_what_is_no_array_is_named():
    source = Source(picture())
    source.dtype = "pixels"
    model = snugfit.fit(classifier(), BUDGET)
    with pytest.raises(TypeError, match=r"a Source of shape .* and dtype 'pixels' is no tensor"):
        model(source)
    snugfit.release(model)


@pytest.mark.cpu_only("numpy sees only the host's memory")
def test_an_output_that_is_made_whole_beyond_the_budget_gives_a_warning():
    model, x = snugfit.fit(nn.Conv2d(1, 16, 3), "16MiB"), torch.randn(1, 1, 600, 600)
    with torch.no_grad():
        output = model(x)
    with pytest.warns(snugfit.BudgetWarning):
        whole = output.numpy()
    snugfit.release(model)
    torch.testing.assert_close(torch.from_numpy(whole), model(x).detach())
