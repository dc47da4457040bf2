"""Predicted layouts, against those that the real kernels return."""

import random

import pytest
import torch

from snugfit.capture import prediction
from snugfit.capture.operators import leaves
from snugfit.capture.tensors import Layout

aten = torch.ops.aten


def laid_out(rng, shape):
    """Permuted, and sometimes sliced or broadcast."""
    order = rng.sample(range(len(shape)), len(shape))
    kind = rng.choice(["dense", "dense", "dense", "sliced", "broadcast"])
    stored = [shape[axis] for axis in order]
    stored[0] = 1 if kind == "broadcast" else stored[0]
    stored[-1] += kind == "sliced"
    tensor = torch.randn(stored)[..., : stored[-1] - (kind == "sliced")]
    return tensor.permute([order.index(axis) for axis in range(len(shape))]).expand(shape)


def calls(rng):
    a, b, c, d = shape = [rng.choice([1, 2, 3, 4, 6, 12]) for _ in range(4)]

    def x(*sizes):
        return laid_out(rng, sizes or shape)

    yield aten.add.Tensor, (x(), x(c, d))
    yield aten.mul.Tensor, (x(), x())
    yield aten.gt.Scalar, (x(), 0.5)
    yield aten.tanh.default, (x(),)
    yield aten.clone.default, (x(),)
    yield aten.sum.dim_IntList, (x(), [1], True)
    yield aten.bmm.default, (x(a, b, c), x(a, c, d))
    yield aten.addmm.default, (x(d), x(b, c), x(c, d))
    yield aten._softmax.default, (x(), 2, False)
    yield aten.native_layer_norm.default, (x(), [c, d], x(c, d), None, 1e-5)
    yield aten.xlogy.Tensor, (x(), x(c, d))
    yield aten.native_batch_norm.default, (x(a + 1, b, c), None, None, None, None, True, 0.1, 1e-5)
    images = torch.randn(a, c, d, 2 * b).permute(0, 3, 1, 2)
    yield aten.native_group_norm.default, (images, None, None, a, 2 * b, c * d, 2, 1e-5)
    yield aten.channel_shuffle.default, (images, 2)


@pytest.mark.parametrize("seed", range(40))
def test_results_have_the_predicted_layouts(seed):
    for op, args in calls(random.Random(seed)):
        predicted = prediction.predict(op, args, {}).fresh
        for fresh, real in zip(predicted, leaves(op(*args)), strict=True):
            assert fresh.layout.same_addresses(Layout.of(real)), op
            assert fresh.nbytes == real.untyped_storage().nbytes()


def test_flash_attention_is_predicted_with_the_numbers_that_it_returns():
    x = Layout(torch.bfloat16, (2, 4, 128, 64), (32768, 8192, 64, 1), 0, torch.device("cuda", 0))
    predicted = prediction.predict(aten._scaled_dot_product_flash_attention.default, (x, x, x), {})
    output, _, _, _, *lengths = predicted.nested(predicted.results)[:6]
    assert (output.layout, lengths) == (x, [128, 128])


def test_a_new_size_needs_no_new_run(monkeypatch):
    prediction.predict(aten.mm.default, (torch.ones(50, 8), torch.ones(8, 9)), {})
    monkeypatch.setattr(prediction, "_run", None)
    (fresh,) = prediction.predict(aten.mm.default, (torch.ones(61, 8), torch.ones(8, 9)), {}).fresh
    assert (fresh.layout.shape, fresh.layout.stride) == ((61, 9), (9, 1))


def test_sizes_that_do_not_match_are_left_to_the_real_kernel():
    assert prediction.predict(aten.mm.default, (torch.ones(5, 8), torch.ones(7, 9)), {}) is None
