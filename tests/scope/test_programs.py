"""Whole programs in one block give plain PyTorch's results, within its budget."""

import copy

import pytest
import torch
import torch.nn.functional as F
from blocks import close, gradients, same_in_a_block, weights
from torch import nn
from torch.utils.checkpoint import checkpoint
from twins import Net, assert_saved_memory, batch, stack

pytestmark = pytest.mark.any_device
UNTILED = {"methods": ("offload", "recompute")}


@pytest.mark.parametrize("budget", ["6MiB", "1GiB"])
def test_a_gan_with_two_optimizers_and_no_model_named(budget):
    def build():
        generator, critic = stack(nn.Dropout(0.1), depth=6), stack(depth=6)
        optimizers = [torch.optim.Adam(it.parameters()) for it in (generator, critic)]

        def program():
            for _ in range(4):
                fake = generator(batch())
                critic.zero_grad()
                (critic(fake.detach()).mean() - critic(batch()).mean()).backward()
                optimizers[1].step()
                generator.zero_grad()
                (-critic(fake).mean()).backward()
                optimizers[0].step()
            return weights(generator, critic), torch.rand(3)

        return (), program

    report = same_in_a_block(build, budget, **UNTILED)
    assert bool(report.bytes_offloaded or report.ops_recomputed) == (budget == "6MiB")


def test_distillation_with_logits_larger_than_the_budget():
    def build():
        student = nn.Sequential(stack(depth=2), nn.Linear(32, 2000)).double()
        teacher, optimizer = copy.deepcopy(student), torch.optim.AdamW(student.parameters())

        def program():
            for _ in range(2):
                x = batch(1024).double()
                with torch.no_grad():
                    target = (teacher(x) / 2).softmax(-1)
                optimizer.zero_grad()
                (-target * student(x).log_softmax(-1)).sum(-1).mean().backward()
                optimizer.step()
            return gradients(student)

        return (student, teacher), program

    assert same_in_a_block(build, "14MiB", close).tiles > 1


def test_tensor_code_with_no_module_at_all():
    def build():
        def program():
            w, x = torch.randn(32, 32, requires_grad=True), batch()
            for _ in range(3):
                h = x
                for _ in range(40):
                    h = torch.tanh(h @ w / 6) + h.sin()
                h.square().mean().backward()
                with torch.no_grad():
                    w -= 0.01 * w.grad
                w.grad = None
            return w.detach()

        return (), program

    assert_saved_memory(same_in_a_block(build, "6MiB", **UNTILED))


def test_a_tensor_that_is_larger_than_the_budget_is_never_whole():
    def build():
        def program():
            points = torch.randn(2000, 3, dtype=torch.float64)
            distances = (points[:, None] - points).square().sum(-1)
            return (-distances).exp().mean(1), distances.amax().item()

        return (), program

    report = same_in_a_block(build, "16MiB", close)
    assert report.tiles > 1
    assert report.plain_peak > 5 * report.planned_peak


def test_idle_models_are_paged_out_for_the_one_that_runs():
    def build():
        models = [stack(depth=3, width=512) for _ in range(4)]

        @torch.no_grad()
        def program():
            x = batch(16, 512)
            for model in 3 * models:
                x = model(x) + 1
            return x

        return models, program

    report = same_in_a_block(build, "6MiB", **UNTILED)
    assert report.bytes_offloaded >= 6 * 2**20


def test_a_model_that_is_built_in_the_block_and_is_larger_than_the_budget():
    def build():
        def program():
            model = stack(depth=12, width=512)
            optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
            for _ in range(2):
                optimizer.zero_grad()
                model(batch(16, 512)).square().mean().backward()
                nn.utils.clip_grad_norm_(model.parameters(), 1e-3)
                optimizer.step()
            return weights(model)

        return (), program

    assert same_in_a_block(build, "8MiB", **UNTILED).bytes_offloaded > 12 * 2**20


@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.parametrize("is_inside", [False, True])
def test_the_programs_own_checkpoint_is_planned_too(use_reentrant, is_inside):
    def run(net, x):
        def region(x):
            return net.body(x.cos()).sin()

        return checkpoint(region, net.first(x), use_reentrant=use_reentrant).mean()

    def build():
        model = Net(run, first=nn.Linear(32, 32), body=stack(nn.Dropout(0.1), depth=12))

        def program():
            for _ in range(3):
                (model(batch()) if is_inside else run(model, batch())).backward()
            return gradients(model), torch.rand(3)

        return (), program

    assert_saved_memory(same_in_a_block(build, "5MiB", **UNTILED))


def test_checkpointed_attention_without_dropout_is_planned_as_one_piece(caplog):
    def layer(net, x):
        return nn.functional.scaled_dot_product_attention(*[net.inner(x)] * 3) + x

    def run(net, x):
        for _ in range(24):  # each checkpoint reads the random state, and sets it again later
            x = checkpoint(layer, net, x, use_reentrant=False)
        return x.mean()

    def build():
        model = Net(run, inner=nn.Linear(32, 32))
        x = batch(2048).view(32, 1, 64, 32)
        return (), lambda: (model(x).backward(), gradients(model), torch.rand(3))

    with caplog.at_level("INFO", "snugfit"):
        same_in_a_block(build, "4MiB", **UNTILED)
    assert 1 <= len(caplog.records) <= 3


class _Cubed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.pow(3).sum(1)

    @staticmethod
    def backward(ctx, gradient):
        (x,) = ctx.saved_tensors
        return (x[:, :, None] * x[:, :, None].expand(-1, -1, 96)).mean(2) * 3 * gradient[:, None]


cubed = _Cubed.apply


def test_the_backward_method_of_a_function_outside_any_model():
    def build():
        x = batch().double().requires_grad_()

        def program():
            cubed(x).sum().backward()
            return x.grad

        return (), program

    assert same_in_a_block(build, "16MiB", close).tiles > 1


def test_reads_writes_and_random_state_keep_their_order_among_recorded_ops():
    def build():
        def program():
            x, seen = torch.randn(600, dtype=torch.float64), []
            noise = torch.randn(600, 1, dtype=torch.float64)
            large = x * noise + torch.rand(600, 600, dtype=torch.float64)
            x.mul_(2)
            torch.manual_seed(5)
            large = large + x + torch.rand(600, dtype=torch.float64)
            seen.append(large.sum().item())
            seen.append((large * 2)[3, :4].tolist())
            with pytest.raises(RuntimeError, match="size"):
                large.exp() + torch.ones(7)
            seen.append(F.normalize(large).amax(0))
            return seen, x, torch.rand(2)

        return (), program

    same_in_a_block(build, "10MiB", close)


def test_a_closure_runs_within_the_block():
    def build():
        model, x = stack(depth=8), batch()
        optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3, history_size=2)

        def closure():
            optimizer.zero_grad()
            (loss := model(x).square().mean()).backward()
            return loss

        return (), lambda: ([optimizer.step(closure).detach() for _ in range(2)], weights(model))

    assert_saved_memory(same_in_a_block(build, "3MiB", **UNTILED))


def test_layers_keep_their_fused_paths():
    def build():
        layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True).eval()
        return (), torch.no_grad()(lambda: [layer(torch.randn(4, 64, 32)) for _ in range(3)])

    same_in_a_block(build, "64MiB")


def test_outputs_that_the_program_keeps_go_to_a_slower_tier():
    def build():
        model = stack(depth=2)

        @torch.no_grad()
        def program():
            kept = [model(batch()) for _ in range(60)]
            return [output.sum() for output in kept], kept[:2]

        return (model,), program

    assert same_in_a_block(build, "6MiB", **UNTILED).bytes_offloaded > 8 * 2**20


def test_weights_that_eager_ops_have_saved_may_be_paged_before_the_backward_pass():
    def build():
        scales = [nn.Parameter(torch.rand(64, 1024) + 0.5) for _ in range(40)]

        def program():
            h = torch.ones(1, 1024, requires_grad=True)
            for scale in scales:
                h = (h * scale).mean(0)
            h.sum().backward()
            return [scale.grad for scale in scales]

        return (), program

    assert same_in_a_block(build, "8MiB", **UNTILED).bytes_offloaded


def test_an_update_follows_ops_that_are_only_recorded():
    def build():
        model = stack(depth=12).double()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        def program():
            output = model(batch(1280).double())
            output.mean().backward()
            similarity = output @ model[-2].weight @ output.T
            optimizer.step()
            return similarity.detach().sum(0), weights(model)

        return (), program

    same_in_a_block(build, "8MiB", close)
