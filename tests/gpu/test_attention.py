"""CUDA's three fused kernels of attention, against plain PyTorch on the same device."""

import pytest
import torch
import torch.nn.functional as F
from gpu_kernels import close_in_tiles, predicted_and_real, runs
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from twins import WAYS, Net, same_when_fitted, state_of

import snugfit

pytestmark = pytest.mark.gpu

KERNELS = {
    "flash": (SDPBackend.FLASH_ATTENTION, torch.float16),
    "efficient": (SDPBackend.EFFICIENT_ATTENTION, torch.float32),
    "cudnn": (SDPBackend.CUDNN_ATTENTION, torch.float16),
}
TOLERANCES = {torch.float16: 1e-2, torch.float32: 1e-4}


def program(kind, batch=3, heads=4, groups=1, length=37, keys=None, mask=None, **options):
    """A fused projection, so that query, key and value are strided views, and then attention."""
    backend, dtype = KERNELS[kind]
    keys, widths = keys or length, [heads, heads // groups, heads // groups]

    def run(net, x):
        split = net.project(x).unflatten(2, (-1, 8)).transpose(1, 2).split(widths, 1)
        query, key, value = split[0], split[1][:, :, :keys], split[2][:, :, :keys]
        bias = mask and mask(net, x)
        with sdpa_kernel(backend):
            return F.scaled_dot_product_attention(
                query, key, value, bias, enable_gqa=groups > 1, **options
            )

    def step(fit):
        table = nn.Parameter(torch.randn(heads, length, keys))
        model = Net(run, project=nn.Linear(8, 8 * sum(widths)), table=table)
        model, x = fit(model.to("cuda", dtype)), torch.randn(batch, length, 8).to("cuda", dtype)
        output = model(x.requires_grad_())
        output.backward(torch.randn(output.shape).to(output))
        return output, x.grad, state_of(model), torch.cuda.get_rng_state()

    return step


def band(net, x):
    at = torch.arange(x.shape[1], device=x.device)
    return (at[:, None] - at).abs() < 5


def padding(net, x):
    return torch.arange(x.shape[1], device=x.device) <= 9 + 7 * x[:, None, :1, :1].abs()


CASES = {
    "plain": {},
    "causal": {"is_causal": True, "scale": 0.3},
    "grouped": {"groups": 2, "is_causal": True},
    "one head of keys": {"groups": 4, "batch": 1},
    "few keys": {"keys": 8, "length": 64},
    "dropout": {"dropout_p": 0.25, "length": 38},
    "grouped dropout": {"dropout_p": 0.25, "groups": 2, "is_causal": True},
    "band": {"mask": band, "batch": 1, "heads": 1},
    "padding": {"mask": padding, "groups": 2},
    "learnt bias": {"mask": lambda net, x: net.table * 2, "length": 48, "dropout_p": 0.25},
}


def cases():
    for kind in KERNELS:
        for name, options in CASES.items():
            refuses = {"flash": "mask" in options, "cudnn": name == "learnt bias"}.get(kind)
            is_new = kind == "efficient" and "groups" in options and torch.__version__ < "2.14"
            if not (refuses or is_new):
                yield kind, name


@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("kind", "name"), list(cases()))
def test_tiles_are_plain_pytorch_with_its_own_dropout(kind, name, seed):
    options, op = CASES[name], f"_scaled_dot_product_{kind}_attention"
    with runs() as (whole, tiles):
        close_in_tiles(program(kind, **options), f"{name} {seed}", TOLERANCES[KERNELS[kind][1]])
    if kind == "cudnn" and "dropout_p" in options:  # its mask cannot be drawn in parts
        assert whole[op] > tiles[op] == 0
    else:
        assert min(tiles[op], tiles[f"{op}_backward"]) > 1
        assert whole[op] == whole[f"{op}_backward"] == 0


@pytest.mark.parametrize("kind", ["flash", "efficient"])
def test_a_kernel_that_draws_otherwise_runs_whole(kind, stub, monkeypatch):
    from cuda_stub.cuda_only import attention

    from snugfit.capture.rules import attention_dropout

    kept, op = attention._kept, f"_scaled_dot_product_{kind}_attention"
    monkeypatch.setattr(attention, "_kept", lambda *args: kept(*args[:-1], per_head=0))
    tried_anew = attention_dropout._draws_by_head.__wrapped__
    monkeypatch.setattr(attention_dropout, "_draws_by_head", tried_anew)
    with runs() as (whole, tiles):
        close_in_tiles(program(kind, **CASES["dropout"]), 0, TOLERANCES[KERNELS[kind][1]])
    assert whole[op] > tiles[op] == 0


def test_a_kernel_that_moves_the_generator_without_dropout_does_so_once(stub, monkeypatch):
    from cuda_stub.cuda_only import attention

    from snugfit.capture.rules import attention_dropout

    advance = attention._advance
    monkeypatch.setattr(attention, "_advance", lambda count: advance(count + 4))
    monkeypatch.setattr(attention_dropout, "_idle_draws", attention_dropout._idle_draws.__wrapped__)
    with runs() as (_, tiles):
        close_in_tiles(program("flash"), 0, TOLERANCES[torch.float16])
    assert tiles["_scaled_dot_product_flash_attention"] > 1


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("kind", KERNELS)
def test_offloaded_and_recomputed_steps_have_the_same_bits(kind, way):
    backend, dtype = KERNELS[kind]

    def run(net, x):
        for layer in net.layers:
            heads = layer(x).unflatten(2, (4, 16)).transpose(1, 2)
            with sdpa_kernel(backend):
                made = F.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.25)
            x = made.transpose(1, 2).flatten(2).tanh()
        return x.float().sum()

    def step(fit):
        layers = nn.ModuleList(nn.Linear(64, 64) for _ in range(4))
        model = fit(Net(run, layers=layers).to("cuda", dtype))
        model(torch.randn(32, 16, 64).to("cuda", dtype)).backward()
        return state_of(model), torch.cuda.get_rng_state()

    report = same_when_fitted(step, **WAYS[way])
    assert report.bytes_offloaded or report.ops_recomputed


@pytest.mark.parametrize(("kind", "name"), list(cases()))
def test_results_lie_where_they_are_predicted(kind, name):
    predicted, real = predicted_and_real(program(kind, **CASES[name]), "attention")
    assert len(real) == 2
    assert predicted == real


def test_attention_is_cut_even_where_its_neighbours_are_cut_by_tokens(dry):
    """`nn.MultiheadAttention` puts the tokens outermost."""
    body = nn.TransformerEncoderLayer(256, 4, 256, batch_first=True).cuda()
    model = snugfit.fit(Net(lambda net, x: net.body(x.repeat(1, 1, 256)).sum(), body=body), "1MiB")
    with pytest.raises(snugfit.BudgetError) as refusal:
        model(torch.zeros(64, 512, 1, device="cuda"))
    snugfit.release(model)
    assert refusal.value.needed < 8 * 64 * 512 * 256 * 4  # the tensors of the whole backward op


@pytest.mark.slow
@pytest.mark.parametrize("kind", KERNELS)
def test_a_long_sequence_trains_in_less_than_one_call_needs(kind, dry):
    backend, dtype = KERNELS[kind]

    def run(net, x):
        heads = (layer(x).unflatten(2, (32, 64)).transpose(1, 2) for layer in net.layers)
        with sdpa_kernel(backend):
            return F.scaled_dot_product_attention(*heads, is_causal=True).sum(dtype=torch.float32)

    layers = nn.ModuleList(nn.Linear(16, 2048) for _ in range(3))
    model, length = Net(run, layers=layers).to("cuda", dtype), 2**17 // dtype.itemsize
    snugfit.fit(model, "768MiB", disk_budget=0)  # the backward op reads and makes 8 of 256 MiB
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_reserved()
    try:
        model(torch.zeros(1, length, 16, device="cuda", dtype=dtype)).backward()
        assert snugfit.report(model).measured_peak <= 768 * 2**20
        assert torch.cuda.max_memory_reserved() - before <= 768 * 2**20
    finally:
        snugfit.release(model)


@pytest.mark.parametrize("kind", ["efficient", "cudnn"])
@pytest.mark.parametrize("groups", [1, 2])
def test_long_keys_get_their_gradients_from_a_loop_for_each_few_heads(kind, groups, monkeypatch):
    from snugfit.capture.rules import fused_attention

    if kind == "efficient" and groups > 1 and torch.__version__ < "2.14":
        pytest.skip("this kernel has no grouped queries yet")
    divided, plain = set(), fused_attention._Attention.loops_for_gradients
    monkeypatch.setattr(fused_attention, "_MOST_MERGED", 1)
    monkeypatch.setattr(
        fused_attention._Attention,
        "loops_for_gradients",
        lambda self: divided.add(plain(self)) or plain(self),
    )
    step = program(kind, batch=1, groups=groups, length=192, mask=band)
    close_in_tiles(step, 0, TOLERANCES[KERNELS[kind][1]])
    assert divided == {4 // groups}
