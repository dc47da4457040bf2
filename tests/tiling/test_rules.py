"""Each access rule, forward and backward, on odd sizes and random tiles, against plain PyTorch."""

import pytest
import torch
import torch.nn.functional as F
from tiles import close_when_fitted, close_when_tiled, random_tiles
from torch import nn
from twins import Net, state_of, train

from snugfit.capture import dataflow
from snugfit.capture.rules import RULES
from snugfit.capture.rules.table import LISTS

pytestmark = pytest.mark.any_device
LINE, IMAGE, VOLUME, TOKENS = (2, 4, 61), (2, 4, 19, 23), (2, 4, 9, 11, 13), (2, 37, 12)
SHAPES = {1: LINE, 2: IMAGE, 3: VOLUME}
CASES = {}


def case(name, shape, function):
    """`function` is one of a tensor, or a class and its arguments."""
    assert name not in CASES
    CASES[name] = shape, function


def layer(kind, *args, **kwargs):
    return kind, args, kwargs


def correlation(stride, padding, dilation):
    """A convolution whose weight is an activation as large as its input."""

    def function(x):
        taps = x[(..., *[slice(None, None, dilation)] * (x.dim() - 2))].sin()
        convolve = getattr(nn.functional, f"conv{x.dim() - 2}d")
        return convolve(x.cos(), taps, None, stride, padding, dilation)

    return function


def classes(x, count=4):
    return (x.detach().select(1, 0) * 10).long() % count


for n, shape in SHAPES.items():
    conv, up = getattr(nn, f"Conv{n}d"), getattr(nn, f"ConvTranspose{n}d")
    for name, kernel, options in [
        ("", 3, {"padding": 1}),
        ("valid, even", 4, {}),
        ("stride", 3, {"stride": 2, "padding": 1}),
        ("long stride", 1, {"stride": 3}),
        ("wide padding", 2, {"stride": 2, "padding": 3}),
        ("dilation", 3, {"dilation": 2, "padding": 1}),
        ("groups", 3, {"groups": 2, "stride": 2, "dilation": 2, "padding": 2}),
    ]:
        case(f"conv{n}d {name}", shape, layer(conv, 4, 6, kernel, **options))
        if name != "wide padding":
            more = {"output_padding": options.get("stride", 1) - 1, "bias": n != 2}
            case(f"transposed{n}d {name}", shape, layer(up, 4, 6, kernel, **options, **more))
    for stride, padding, dilation in (1, 1, 1), (2, 3, 1), (1, 2, 2):
        case(f"correlation{n}d {stride} {padding}", shape, correlation(stride, padding, dilation))
    case(f"conv{n}d same", shape, layer(conv, 4, 4, 5, padding="same", groups=4))
    for mode in "reflect", "replicate", "circular":
        case(f"conv{n}d {mode}", shape, layer(conv, 4, 3, 3, padding=2, padding_mode=mode))
    maximum, average = getattr(nn, f"MaxPool{n}d"), getattr(nn, f"AvgPool{n}d")
    for name, args, options in [
        ("", (2,), {}),
        ("overlapping", (3, 2, 1), {}),
        ("ceil", (3, 2), {"ceil_mode": True}),
        ("ceil, padded", (2, 2, 1), {"ceil_mode": True}),
        ("gaps", (2, 3), {}),
    ]:
        case(f"max{n}d {name}", shape, layer(maximum, *args, **options))
        case(f"average{n}d {name}", shape, layer(average, *args, **options))
    case(f"max{n}d dilated", shape, layer(maximum, 3, 1, 1, 2))
    case(f"average{n}d of data", shape, layer(average, 3, 2, 1, True, False))
    for size in 1, 3, 5:
        for kind in "Max", "Avg":
            pool = getattr(nn, f"Adaptive{kind}Pool{n}d")
            case(f"adaptive {kind}{n}d {size}", shape, layer(pool, size))
    smooth = ["linear", "bilinear", "trilinear"][n - 1]
    for mode in "nearest", "nearest-exact", smooth, *["bicubic"] * (n == 2):
        for scale in 2, 1.7, 0.6:
            case(f"{mode}{n}d x{scale}", shape, layer(nn.Upsample, None, scale, mode))
    case(f"{smooth} to corners", shape, layer(nn.Upsample, 17, None, smooth, True))
    case(f"batch norm{n}d", shape, layer(getattr(nn, f"BatchNorm{n}d"), 4))
    case(
        f"instance norm{n}d",
        shape,
        layer(getattr(nn, f"InstanceNorm{n}d"), 4, 1e-5, 0.1, *[True] * 2),
    )
    case(f"group norm{n}d", shape, layer(nn.GroupNorm, 2, 4))
    case(f"layer norm{n}d", shape, layer(nn.LayerNorm, shape[1:]))
    case(f"cross entropy{n}d", shape, lambda x: F.cross_entropy(x, classes(x)))

case("cumulative batch norm", IMAGE, layer(nn.BatchNorm2d, 4, momentum=None, affine=False))
case("layer norm of rows", (2, 37, 6), layer(nn.LayerNorm, 6))
case("rms norm", TOKENS, layer(nn.RMSNorm, 12))
case("linear", TOKENS, layer(nn.Linear, 12, 7))
case("linear of long rows", (2, 301), layer(nn.Linear, 301, 3))
case("prelu", IMAGE, layer(nn.PReLU, 4))
case("pixel shuffle", IMAGE, layer(nn.PixelShuffle, 2))
case("pixel unshuffle", (2, 2, 21, 27), layer(nn.PixelUnshuffle, 3))
case("channel shuffle", IMAGE, layer(nn.ChannelShuffle, 2))
for name in [
    "ReLU",
    "ReLU6",
    "LeakyReLU",
    "ELU",
    "CELU",
    "SELU",
    "SiLU",
    "Mish",
    "Hardswish",
    "Hardsigmoid",
    "Hardtanh",
]:
    case(name, IMAGE, layer(getattr(nn, name)))
    case(f"{name} in place", IMAGE, layer(getattr(nn, name), inplace=True))
for name in [
    "GELU",
    "Tanh",
    "Sigmoid",
    "Softplus",
    "Softshrink",
    "Hardshrink",
    "LogSigmoid",
    "Softsign",
]:
    case(name, IMAGE, layer(getattr(nn, name)))


def slices_in_place(x):
    y = x.clone()
    y[:, 1:3, 4:11] = x[:, :2, 2:9].sin()
    y[..., 3].mul_(2)
    y[0].zero_()
    return y


def attention(x, **options):
    heads = x.unflatten(2, (3, 4)).transpose(1, 2)
    return F.scaled_dot_product_attention(heads, heads.sin(), heads.cos(), **options)


def causal_and_padded(x):
    """A long causal mask becomes this call, which `F.scaled_dot_product_attention` refuses."""
    heads = x.unflatten(2, (3, 4)).transpose(1, 2).contiguous().cpu()
    bias = band(x)[None, None, :1].cpu().to(x.dtype).log()
    op = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    return op(heads, heads.sin(), heads.cos(), is_causal=True, attn_mask=bias)[0].to(x.device)


def band(x):
    at = torch.arange(x.shape[1])
    return (at[:, None] - at).abs() < 5


def by_hand(x):
    later = torch.ones(37, 37, dtype=torch.bool).triu(1)
    return (x @ x.mT).masked_fill(later, -torch.inf).softmax(-1) @ x


for name, function in {
    "attention": attention,
    "causal attention": lambda x: attention(x, is_causal=True),
    "banded attention": lambda x: attention(x, attn_mask=band(x), scale=0.3),
    "causal, padded attention": causal_and_padded,
    "grouped attention": lambda x: F.scaled_dot_product_attention(
        x.unflatten(2, (4, 3)).transpose(1, 2),
        *[x[..., :6].unflatten(2, (2, 3)).transpose(1, 2)] * 2,
        is_causal=True,
        enable_gqa=True,
    ),
    "attention by hand": by_hand,
    "gram matrix": lambda x: torch.einsum("bti,btj->bij", x, x.sin()),
    "baddbmm": lambda x: torch.baddbmm(x[:, :1, :1], x.mT, x.cos(), beta=0.5, alpha=2),
    "embedding": lambda x: F.embedding((x.detach() * 9).long() % 5, x[0, :5, :3]),
    "index": lambda x: x[:, torch.arange(50) * 7 % 40 - 3].sin() + x[0][torch.arange(50) % 5],
    "index_copy": lambda x: x.cos().index_copy(1, torch.arange(37) * 5 % 37, x.sin()),
    "index_put": lambda x: x.sin().index_put((torch.tensor([1]),), x[0].cos()),
    "rotary": lambda x: torch.cat([-x[..., 6:], x[..., :6]], -1) * torch.arange(37.0)[:, None],
    "shifted targets": lambda x: F.cross_entropy(
        x[:, :-1].flatten(0, 1), classes(x.mT, 12)[:, 1:].flatten(), ignore_index=2
    ),
    "tril": lambda x: x.tril(-2) + x.triu(3),
}.items():
    case(name, TOKENS, function)

for name, function in {
    "broadcasts": lambda x: x * x[:1, :, :1] + x[:, :1] / (2 + x[..., :1].abs()) - x[0, 0, 0],
    "where": lambda x: torch.where(x > 0, x.exp(), 1 - x).clamp(0.5, 2).maximum(x),
    "casts": lambda x: (x > 0).double() * x + (x * 5).long(),
    "gate": lambda x: x * x.mean((2, 3), keepdim=True).sigmoid(),
    "frozen batch norm": lambda x: F.batch_norm(x, torch.ones(4), torch.ones(4) * 3, x[0, :, 0, 0]),
    "large mean": lambda x: F.batch_norm(x + 1e4, None, None, training=True),
    "antialiased": lambda x: F.interpolate(x, (7, 9), mode="bilinear", antialias=True),
    "antialiased cubic": lambda x: F.interpolate(x, (31, 9), mode="bicubic", antialias=True),
    "from one pixel": lambda x: x + F.interpolate(x.mean((2, 3), True), (19, 23), mode="bilinear"),
    "max indices": lambda x: F.max_pool2d(x, 3, 2, 1, return_indices=True),
    "max without a batch": lambda x: F.max_pool2d(x[0], (2, 17), (3, 2), (1, 4)),
    "max of ties": lambda x: F.max_pool2d(x.relu(), 3, 2, 1),
    "pad": lambda x: F.pad(x, (3, -2, 0, 7, 1, 1), value=2.5),
    "crop and reflect": lambda x: F.pad(x, (5, -3, -2, 9), "reflect"),
    "slices": lambda x: x[:, 1:, 3:-2:3, -9:] * x[1, 0, 2, 1:18:2],
    "an empty slice": lambda x: torch.cat([x.sin(), x[..., x.shape[-1] :]], -1),
    "slices in place": slices_in_place,
    "cat": lambda x: torch.cat([torch.cat([x, x[:, :, :5].sin()], 2)] * 2, 1),
    "stack": lambda x: torch.stack([x, x.cos()], 2),
    "split": lambda x: x.split([7, 12], 2)[1].sin() * sum(x.unbind(1))[:, None, 7:],
    "permute": lambda x: x.permute(3, 0, 2, 1).sin().contiguous(),
    "reshape": lambda x: x.flatten(2).mT.sin().reshape(2, 23, 19, 4).cos().flatten(0, 1),
    "transposed sum": lambda x: x[..., :19] + x[..., 4:].mT.sin(),
    "expand and repeat": lambda x: x[:, :1].expand(2, 8, 19, 23) * x.repeat(1, 2, 1, 1),
    "flip and roll": lambda x: x.flip(1) * x.roll(3, 3),
    "sums": lambda x: (x.sum(), x.sum(1), x.mean((0, 2)), x.mean(3, True)),
    "variances": lambda x: (x.var(), x.std((2, 3)), *torch.var_mean(x, 1, correction=0)),
    "maxima": lambda x: (x.max(), x.amax((2, 3)), x.amin(1), *x.max(2), *x.min(1, True)),
    "argmax": lambda x: (x.argmax(), x.argmin(2), x.round().argmax(3, True), x.argmax(1), x.sin()),
    "any and all": lambda x: ((x > 2).any(2), (x > -9).all(), x.sin()),
    "norms": lambda x: (x.norm(), F.normalize(x), x.norm(1, (2, 3)), x.logsumexp((2, 3))),
    "softmax": lambda x: (x.softmax(1), x.log_softmax(3), x.flatten(2).softmax(2)),
    "along an axis": lambda x: (x.cumsum(1), *x.sort(1), *x.topk(2, 1), F.glu(x, 1)),
    "gather": lambda x: x.gather(1, classes(x)[:, None]),
    "bucketize": lambda x: (
        x * torch.bucketize(x.contiguous(), torch.tensor([-1, 0, 0.5]), right=True)
    ),
    "searchsorted": lambda x: (
        x * torch.searchsorted(x.sort().values.contiguous(), x.sin().contiguous())
    ),
    "index_select": lambda x: x.index_select(1, torch.tensor([3, 0, 0])),
    "scatter": lambda x: x * torch.zeros_like(x).scatter_(1, classes(x)[:, None], 1),
    "one-hot": lambda x: x * F.one_hot(classes(x), 4).permute(0, 3, 1, 2),
    "cross entropy, weighted": lambda x: F.cross_entropy(
        x, classes(x), torch.arange(1.0, 5), ignore_index=1, label_smoothing=0.1
    ),
    "cross entropy of each": lambda x: F.cross_entropy(x, classes(x), reduction="none"),
    "cross entropy, soft": lambda x: F.cross_entropy(x, x.cos().softmax(1)),
    "kl": lambda x: F.kl_div(x.log_softmax(1), x.cos().softmax(1), reduction="batchmean"),
}.items():
    case(name, IMAGE, function)

for name in ["mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "binary_cross_entropy"]:
    for reduction in "mean", "sum", "none":

        def loss(x, name=name, reduction=reduction):
            return getattr(F, name)(x.sigmoid(), x.detach().cos().abs(), reduction=reduction)

        case(f"{name} {reduction}", IMAGE, loss)
case("soft margin", IMAGE, lambda x: F.soft_margin_loss(x, x.detach().cos().sign()))
case(
    "with logits",
    IMAGE,
    lambda x: F.binary_cross_entropy_with_logits(
        x, (x.cos() > 0).double(), pos_weight=torch.arange(23.0)
    ),
)


def with_out(function, shape=None, part=...):
    """Writes into a buffer, or a part of one, as code does that saves memory by hand."""

    def run(x):
        buffer = torch.zeros(shape or x.shape)
        function(x.detach(), out=buffer[part])
        return x.sin().sum() * buffer

    return run


case("out, pointwise", IMAGE, with_out(lambda x, out: torch.add(x, x.cos(), alpha=3, out=out)))
case("out, own operand", IMAGE, with_out(lambda x, out: torch.sub(x, out.add_(1), out=out)))
case("out, product", (61, 47), with_out(lambda x, out: torch.mm(x, x.T, out=out), (61, 61)))
case("out, slice", (61, 47), with_out(torch.exp, (70, 47), slice(4, 65)))
case("out, sum", IMAGE, with_out(lambda x, out: torch.sum(x, 1, out=out), (2, 19, 23)))
case("out, cat", LINE, with_out(lambda x, out: torch.cat([x, x.cos()], 1, out=out), (2, 8, 61)))


@pytest.fixture
def whole_ops(monkeypatch):
    """The ops on large tensors for which no rule applied."""
    names, lowered = set(), dataflow.lowered

    def spy(kernel, grain):
        parts = lowered(kernel, grain)
        if parts == [kernel] and kernel.operator.name.strip("_") and kernel.parts == []:
            large = any(v.nbytes > 8 * grain for v in kernel.reads if not v.external)
            names.update(
                [kernel.operator.name] * (large and isinstance(kernel.op, torch._ops.OpOverload))
            )
        return parts

    monkeypatch.setattr(dataflow, "lowered", spy)
    return names


@pytest.mark.parametrize("name", CASES)
def test_an_op_in_tiles_is_the_op(name, whole_ops, seed):
    shape, function = CASES[name]

    def program(fit):
        def run(net, x):
            made = net.op(x * net.scale)
            return made if isinstance(made, tuple) else (made,)

        op = function[0](*function[1], **function[2]) if isinstance(function, tuple) else function
        model = fit(Net(run, op=op, scale=nn.Parameter(torch.rand(shape[-1]) + 0.5)))
        x = torch.randn(shape)
        x = x.movedim(1, -1).contiguous().movedim(-1, 1) if seed % 2 else x
        outputs = model(x.requires_grad_())
        sum((y * torch.randn(y.shape)).sum() for y in outputs if y.requires_grad).backward()
        return outputs, x.grad, state_of(model)

    close_when_tiled(program, f"{name} {seed}")
    assert not whole_ops


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_grouped_product_in_tiles(dtype, whole_ops, seed):
    """It has no kernel for float64. One group is empty."""

    def run(net, x):
        ends = torch.tensor([9, 9, 40, 61], dtype=torch.int32)
        hidden = torch._grouped_mm(x.sin(), net.up.mT, ends).tanh()
        return torch._grouped_mm(hidden, net.down, ends)

    def program(fit):
        up, down = (nn.Parameter(torch.randn(4, 24, 16).to(dtype) / 4) for _ in range(2))
        x = torch.randn(61, 16).to(dtype).requires_grad_()
        return train(fit(Net(run, up=up, down=down)), x), x.grad

    with random_tiles(seed):
        report = close_when_fitted(program, "256MiB", 8 * torch.finfo(dtype).eps)
    assert report.tiles > 1
    assert not whole_ops


def test_each_rule_is_of_a_real_op():
    assert [
        name
        for name in RULES.keys() - {LISTS}
        if " " not in name and "::" not in name and not hasattr(torch.ops.aten, name)
    ] == []


@pytest.fixture(params=[0, pytest.param(1, marks=pytest.mark.slow)])
def seed(request):
    return request.param
