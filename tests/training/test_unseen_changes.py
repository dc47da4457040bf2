"""Memory that changes with no op: through numpy, `.data`, a fused optimizer or a raw pointer."""

import numpy as np
import pytest
import torch
from random_programs import WAYS_TO_SHARE, RawSine, at_address, share
from tiles import close_when_tiled, float64
from torch import nn
from twins import Net, assert_saved_memory, same_when_fitted, stack, state_of, train

import snugfit
from snugfit.capture import aliases
from snugfit.capture.kernel import Kernel
from snugfit.errors import UnsupportedError

LARGE = 6000, 32  # in float64, more than what is copied as a matter of course


def uniform(shape, seed=0):
    return np.random.default_rng(seed).uniform(-1, 1, shape)


@pytest.fixture(autouse=True)
def in_float64():
    with float64():
        yield


@pytest.mark.parametrize("how", WAYS_TO_SHARE)
def test_forward_refills_a_buffer_and_reads_what_torch_wrote(how):
    def program(fit):
        tensor, array = share(uniform(LARGE), how)

        def run(net, x):
            for seed in range(2):
                array[...] = uniform(LARGE, seed)
                x = net.body(x + tensor.sin())
            tensor.copy_(x.detach())
            return x * array.mean()

        model = fit(Net(run, body=stack(depth=1), frame=tensor))
        return train(model, torch.randn(LARGE)), torch.tensor(array)

    same_when_fitted(program, methods="recompute")


@pytest.mark.parametrize("how", WAYS_TO_SHARE)
def test_an_earlier_array_on_statistics_is_used_after_their_batch_norm(how):
    def program(fit):
        norm = nn.BatchNorm1d(32)
        norm.running_mean, array = share(uniform(32), how)

        def run(net, x):
            x = net.norm(net.body(x))
            array[0] += 1
            return x * array.sum()

        model = fit(Net(run, body=stack(depth=1), norm=norm))
        return train(model, torch.randn(512, 32)), torch.tensor(array)

    same_when_fitted(program, methods="recompute")


def test_a_dlpack_array_of_a_tensor_that_only_a_closure_has():
    def program(fit):
        tensor, arrays = torch.zeros(32), [np.ones(32)]

        def run(net, x):
            tensor.add_((x := net.body(x)).detach()[0])
            return x * arrays[-1].sum()

        model, x = fit(Net(run, body=stack(depth=1))), torch.randn(512, 32)
        before = train(model, x)
        arrays.append(np.from_dlpack(tensor))
        return before, train(model, x)

    same_when_fitted(program, methods="recompute")


def test_warm_steps_do_not_search_for_arrays(monkeypatch):
    def run(net, x):
        x, total, count = net.norm(net.body(x)), torch.tensor(0.0), torch.zeros(32, dtype=int)
        total += x.sum()
        count += x.argmax(0)
        average.lerp_(x.detach()[0], 0.1)
        return total * count

    average, searches, search = torch.zeros(32), [], aliases.reachable
    monkeypatch.setattr(aliases, "reachable", lambda: searches.append(1) or search())
    model = snugfit.fit(Net(run, body=stack(depth=1), norm=nn.BatchNorm1d(32)), "min")
    views = model.state_dict()
    for _ in range(3):
        train(model, torch.randn(512, 32))
    assert views
    assert len(searches) == 1


def test_an_input_that_is_refilled_while_it_is_recomputed_from_is_refused(monkeypatch):
    def call(kernel, *arguments):
        if any(guard.region.nbytes >= array.nbytes for guard in kernel.guards):  # as a thread may
            array.fill(0)
            monkeypatch.undo()
        return original(kernel, *arguments)

    def run(net, x):
        return net.body(x - 0.5).sum() + net.tail(torch.ones(LARGE)).sum()

    array, original = uniform(LARGE), Kernel._call
    model = snugfit.fit(Net(run, body=stack(depth=1), tail=stack()), "min", methods="recompute")
    monkeypatch.setattr(Kernel, "_call", call)
    with pytest.raises(UnsupportedError, match="changed in place"):
        train(model, torch.from_numpy(array))


def test_the_copy_of_a_buffer_that_forward_has_overwritten_is_within_the_budget():
    def run(net, x):
        for buffer in net.state:
            buffer.add_(1)
        return net.body(x * buffer.sum().item())

    def program(fit):
        state = nn.ParameterList(nn.Parameter(torch.zeros(4000, 32), False) for _ in range(2))
        return train(fit(Net(run, body=stack(), state=state)), torch.randn(1024, 32))

    report = same_when_fitted(program, "6MiB", methods="recompute")
    assert report.measured_peak <= report.budget < report.plain_peak


def test_the_generator_states_of_many_dropouts_are_within_the_budget():
    def program(fit):
        layers = (part for _ in range(40) for part in (nn.Linear(16, 16), nn.Dropout(0.1)))
        return train(fit(nn.Sequential(*layers)), torch.randn(256, 16))

    report = same_when_fitted(program, "1.5MiB", methods="recompute")
    assert report.measured_peak <= report.budget < report.plain_peak


def test_more_frames_than_the_budget_holds():
    def run(net, count):
        frame, total = np.empty(LARGE), 0
        for seed in range(count):
            frame[:] = seed
            total = total + net.layer(torch.from_numpy(frame).cos().mean(0))
        return total

    report = same_when_fitted(lambda fit: train(fit(Net(run, layer=stack(depth=1))), 12), "8MiB")
    assert report.measured_peak <= report.budget


def test_a_change_with_no_room_for_a_copy_is_refused_and_no_change_is_not():
    array = uniform((20_000, 32))

    def run(net, x, refills):
        mean = x.mean(0)
        array[0, 0] += refills
        return net.layer(mean)

    model = snugfit.fit(Net(run, layer=nn.Linear(32, 1)), "7MiB", disk_budget=0)
    with pytest.raises(UnsupportedError, match="changed through numpy"):
        model(torch.from_numpy(array), 1)
    x = torch.from_numpy(array)
    assert torch.equal(model(x, 0), model.layer(x.mean(0)))


def fused_step(model, _):
    for weight in model.parameters():
        weight.grad = torch.ones_like(weight)
    torch.optim.AdamW(model.parameters(), 0.1, fused=True).step()


def in_inference_mode(_, x):
    with torch.inference_mode():
        x.mul_(2)


def weights(model):
    return [p for p in model.parameters() if p.dim() == 2]


CHANGES = {
    "input": lambda _, x: x.zero_(),
    "input in inference mode": in_inference_mode,
    "input through numpy": lambda _, x: x.numpy().fill(0),
    "input shuffled": lambda _, x: x.data.copy_(x.flip(0)),
    "bias": lambda model, _: model.body[0].bias.detach().zero_(),
    "data": lambda model, _: [p.data.mul_(2) for p in model.parameters()],
    "new data": lambda model, _: [setattr(p, "data", p.data * 2) for p in model.parameters()],
    "dlpack": lambda model, _: [np.from_dlpack(p.detach()).fill(0.1) for p in weights(model)],
    "fused step": fused_step,
}


def changing(change, shape, **sizes):
    def run(net, x):
        return net.norm(net.body(x - 0.5)).sin()

    def program(fit):
        model = fit(Net(run, body=stack(**sizes), norm=nn.LayerNorm(shape[1])))
        with torch.inference_mode(change is in_inference_mode):
            x = torch.randn(shape)
        loss = model(x).var()
        change(model, x)
        loss.backward()
        return state_of(model)

    return program


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_the_passes(change):
    program = changing(CHANGES[change], (512, 32))
    assert same_when_fitted(program, methods="recompute").ops_recomputed


@pytest.mark.parametrize("change", ["input through numpy", "data", "fused step"])
def test_a_change_between_tiled_passes(change):
    close_when_tiled(changing(CHANGES[change], (24, 8), depth=2, width=8))


def test_old_weights_are_stored_when_an_optimizer_steps_and_otherwise_it_is_refused():
    def program(change):
        def run(net, x):
            with torch.no_grad():  # cheap to recompute from a weight that has no room twice
                targets = [net.table[rows] * 2 for rows in x]
            return sum((net.scale * target.sin()).var() for target in targets)

        def steps(fit):
            table = nn.Parameter(torch.randn(24_000, 32), requires_grad=False)
            scale = nn.Parameter(torch.ones(32))
            model = fit(Net(run, table=table, scale=scale))
            loss = model(torch.randint(24_000, (20, 1000)))
            change(model, None)
            loss.backward()
            return scale.grad

        return steps

    options = {"budget": "12MiB", "write_price": 1000, "methods": ["offload", "recompute"]}
    with pytest.raises(UnsupportedError, match="changed in place"):
        same_when_fitted(program(CHANGES["data"]), **options)

    def step(model, _):
        model.table.grad = torch.ones(()).expand_as(model.table)  # a dense one would have no room
        torch.optim.SGD([model.table], 0.1, foreach=False).step()

    with pytest.warns(snugfit.BudgetWarning):  # the table comes back beside its new values
        assert same_when_fitted(program(step), **options).ops_recomputed


def test_an_input_of_an_op_that_looks_at_its_data_changes_between_the_passes():
    def program(fit):
        model = fit(Net(lambda net, x, mask: net.body(x[mask]), body=stack()))
        x = torch.randn(LARGE)
        loss = model(x, x[:, 0] > -2).var()
        x.zero_()
        loss.backward()
        return state_of(model)

    assert same_when_fitted(program, methods="recompute").ops_recomputed


def test_a_second_call_writes_to_an_array_that_the_first_is_recomputed_from():
    def run(net, x, arrays):
        for array in arrays:
            array *= 2
        return net.body(x)

    def program(fit):
        model = fit(Net(run, body=stack()))
        loss = model(torch.randn(512, 32), []).var()
        arrays = [np.from_dlpack(weight.detach()) for weight in model.parameters()]
        (loss + model(torch.randn(512, 32), arrays).var()).backward()
        return state_of(model)

    assert same_when_fitted(program, methods="recompute").ops_recomputed


def test_a_change_in_the_middle_of_the_backward_pass_is_refused():
    model = snugfit.fit(nn.Sequential(nn.Tanh(), stack()), "min", methods="recompute")
    x = torch.randn(512, 32)
    model[1][-2].weight.register_hook(lambda _: x.numpy().fill(0))
    with pytest.raises(UnsupportedError, match="changed in place"):
        train(model, x)


def test_what_only_autograd_holds_of_a_raw_kernel_is_offloaded():
    def program(fit):
        model = stack(depth=12)
        for activation in model[1::2]:
            activation.forward = RawSine.apply
        return train(fit(model), torch.randn(1024, 32))

    report = same_when_fitted(program, "3MiB", methods=["offload", "recompute"])
    assert_saved_memory(report)


@pytest.mark.parametrize("methods", ["offload", "recompute"])
def test_a_tensor_stays_put_while_its_address_is_kept(methods):
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            context.address = x.data_ptr() + 0
            return x * x

        @staticmethod
        def backward(context, gradient):
            assert context.saved_tensors[0].data_ptr() == context.address
            return gradient * 2 * torch.tensor(at_address(context.address, gradient)).view(-1, 32)

    def program(fit):
        run = lambda net, x: net.second(Square.apply(net.first(x)))  # noqa: E731
        return train(fit(Net(run, first=stack(), second=stack())), torch.randn(512, 32))

    same_when_fitted(program, methods=methods)


def test_the_next_write_through_a_kept_address_is_seen():
    def run(net, x):
        buffer = x * 1
        memory = at_address(buffer.data_ptr(), buffer)
        for seed in range(3):
            memory[:] = uniform(memory.shape, seed)
            x = net.body(x * buffer.cos())
        return x

    def program(fit):
        return train(fit(Net(run, body=stack(depth=1))), torch.randn(512, 32))

    assert same_when_fitted(program, methods="recompute").ops_recomputed


def test_an_address_is_a_number():
    storage = torch.ones(2).untyped_storage()
    address = aliases.Address(storage.data_ptr(), storage)
    moved = address + 8
    assert torch.tensor([address, moved]).diff().item() == 8
    del address
    assert storage._cdata in aliases.addressed
    del moved
    assert storage._cdata not in aliases.addressed
