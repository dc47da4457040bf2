"""Many calls before one backward pass cost the same each, and are exact and inside the budget."""

from unittest import mock

import pytest
import torch
from devices import room_of
from pages import heavy, same_when_paged
from tiles import close_when_tiled
from torch import nn
from twins import WAYS, Net, assert_saved_memory, batch, same_when_fitted, stack, state_of

import snugfit
from snugfit.capture.tape import Tape

pytestmark = pytest.mark.any_device


def unrolled(cell, calls, between=lambda *_: None):
    hidden, inputs = None, torch.randn(calls, 128, 32)
    for call, x in enumerate(inputs):
        hidden = cell(x, hidden)
        between(call, inputs)
    hidden.sum().backward()
    return state_of(cell)


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
def test_the_tape_stays_as_short_however_many_calls_came_before(way):
    prune, lengths = Tape.prune, []

    def counting(tape):
        lengths.append(len(tape.kernels))
        prune(tape)

    def program(fit):
        return unrolled(fit(nn.GRUCell(32, 32)), 60)

    with mock.patch.object(Tape, "prune", counting):
        report = same_when_fitted(program, room_of("6MiB"), **WAYS[way])
    assert_saved_memory(report)
    assert report.measured_peak <= report.budget
    whole = max(lengths)  # in the backward pass
    assert sum(length > whole / 3 for length in lengths) <= 3


@pytest.mark.parametrize("change", ["a weight", "an input", "an optimizer"])
def test_archived_calls_are_recomputed_from_what_they_have_read(change):
    def program(fit):
        model, loss, x = fit(stack(nn.BatchNorm1d(32), depth=2)), 0, batch(256)
        biases = [model[0].bias, model[3].bias]
        for call in range(24):
            loss = loss + model(x + call if change != "an input" else x.data).mean()
            if call % 7 == 6 and change == "an optimizer":
                for bias in biases:
                    bias.grad = torch.ones_like(bias)
                torch.optim.SGD(biases, 0.1).step()
            elif call % 7 == 6:
                (x if change == "an input" else biases[0]).data.mul_(1.5)
        loss.backward()
        return state_of(model)

    assert_saved_memory(same_when_fitted(program, room_of("4MiB"), **WAYS["recompute"]))


def test_many_paged_calls():
    def program(fit):
        model = fit(heavy())
        sum(model(torch.randn(4, 256)).square().mean() for _ in range(7)).backward()
        return state_of(model)

    same_when_paged(program)


def test_many_tiled_calls():
    def program(fit):
        model = fit(nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Tanh()))
        sum(model(torch.randn(1, 3, 12, 12)).square().mean() for _ in range(7)).backward()
        return state_of(model)

    close_when_tiled(program)


def test_only_its_slice_of_an_input_counts_while_a_graph_is_kept():
    model, data = snugfit.fit(stack(), room_of("3MiB")), batch(2**16)
    loss = model(data[:2048]).sum()
    loss.backward(retain_graph=True)
    loss.backward()
    assert snugfit.report(model).measured_peak <= snugfit.report(model).budget
    snugfit.release(model)


def test_rows_of_two_staging_buffers_are_not_taken_to_have_changed():
    def program(fit):
        model, loss = fit(Net(lambda net, x: net.layers(x * 2).mean(), layers=stack())), 0
        buffers = [torch.zeros(4, 2048, 32) for _ in range(2)]
        for call in range(8):
            loss = loss + model(buffers[call % 2][call // 2].copy_(batch()))
        loss.backward()
        return state_of(model)

    assert_saved_memory(same_when_fitted(program, room_of("10MiB"), **WAYS["recompute"]))


def test_a_large_table_changes_between_archived_calls():
    def program(fit):
        model, loss = fit(nn.Sequential(nn.Embedding(20000, 64), stack(width=64))), 0
        for call in range(7):
            loss = loss + model(torch.randint(20000, (4096,))).mean()
            model[0].weight.detach().mul_(0.9 if call == 4 else 1)
        loss.backward()
        return state_of(model)

    assert_saved_memory(same_when_fitted(program, room_of("48MiB"), **WAYS["both"]))
