"""Predicted peaks and FLOPs, against torch's profiler and its counter."""

import pytest
import timm
import torch
import transformers
from allocator import allocator_peak
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from twins import Net, assert_same, stack

import snugfit
from snugfit.units import MiB

pytestmark = pytest.mark.usefixtures("earlier_garbage_stays")


def vision(name, side=384, batch=2):
    body = timm.create_model(name, num_classes=10).to(memory_format=torch.channels_last)
    images = torch.randn(batch, side, side, 3).permute(0, 3, 1, 2)
    return Net(lambda net, x: net.body(x).square().mean(), body=body), (images,), {}


def language(kind, config, **sizes):
    tokens = torch.randint(2000, (2, 384))
    return kind(config(vocab_size=8000, use_cache=False, **sizes)), (tokens,), {"labels": tokens}


JOBS = {
    "resnet": lambda: vision("resnet18"),
    "mobilenet": lambda: vision("mobilenetv3_small_050", batch=8),
    "gpt2": lambda: language(
        transformers.GPT2LMHeadModel, transformers.GPT2Config, n_embd=128, n_layer=4, n_head=4
    ),
    "llama": lambda: language(
        *(transformers.LlamaForCausalLM, transformers.LlamaConfig),
        **{"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 4},
        num_attention_heads=4,
    ),
}


def step_of(model, args, kwargs):
    def step():
        output = model(*args, **kwargs)
        loss = getattr(output, "loss", output)
        del output
        loss.backward()
        model.zero_grad()

    return step


@pytest.mark.parametrize("measure", [False, True])
@pytest.mark.parametrize("job", JOBS)
def test_the_plain_peak_is_within_a_twentieth(job, measure):
    model, args, kwargs = JOBS[job]()
    predicted = snugfit.plan(model, args, kwargs, measure=measure).plain_peak
    real = allocator_peak(step_of(model, args, kwargs), model, *args)
    assert predicted == pytest.approx(real, rel=0.05)


@pytest.mark.parametrize("job", JOBS)
def test_inference_counts_what_variables_still_refer_to(job):
    model, args, _ = JOBS[job]()
    predicted = snugfit.plan(model, args, inference=True, measure=True).plain_peak
    assert all(module.training for module in model.modules())
    with torch.no_grad():
        real = allocator_peak(lambda: model.eval()(*args), model, *args)
    assert predicted == pytest.approx(real, rel=0.03)


@pytest.mark.parametrize("optimizer", ["sgd", "momentum", "adam", "adamw", "rmsprop"])
def test_an_optimizers_state_and_temporaries_count(optimizer):
    model, x = stack(width=1024, depth=3), torch.randn(8, 1024)
    kinds = {"adam": "Adam", "adamw": "AdamW", "rmsprop": "RMSprop"}
    settings = {"momentum": 0.9} if optimizer == "momentum" else {}
    real = getattr(torch.optim, kinds.get(optimizer, "SGD"))(model.parameters(), **settings)
    by_name, by_itself = (snugfit.plan(model, x, optimizer=it) for it in (optimizer, real))

    def steps():
        for _ in range(2):
            real.zero_grad()
            model(x).sum().backward()
            real.step()

    assert by_name.plain_peak == by_itself.plain_peak
    assert by_name.plain_peak == pytest.approx(allocator_peak(steps, model, x), rel=0.02)


@pytest.mark.parametrize(
    ("job", "share", "methods"),
    [
        pytest.param("resnet", 0.8, ["offload", "recompute"], marks=pytest.mark.slow),
        ("mobilenet", 0.5, ["recompute"]),
        pytest.param("mobilenet", 0.2, None, marks=pytest.mark.slow),
        ("gpt2", 0.6, ["offload", "recompute"]),
        ("llama", 0.45, None),
    ],
)
def test_a_fitted_step_never_takes_more_than_predicted(job, share, methods):
    model, args, kwargs = JOBS[job]()
    budget = int(share * snugfit.plan(model, args, kwargs).plain_peak)
    options = {"budget": budget, "methods": methods}
    predicted = [snugfit.plan(model, args, kwargs, **options, measure=m) for m in (False, True)]
    snugfit.fit(model, **options)
    step = step_of(model, args, kwargs)

    def steps():
        # The profiler sees a weight leave memory, when it is paged, only if it saw it come.
        for weight in model.parameters():
            weight.data = weight.data.clone()
        for _ in range(3):
            step()

    real = allocator_peak(steps, *model.buffers(), *args)
    report = snugfit.report(model)
    snugfit.release(model)
    assert all(real <= analysis.planned_peak <= budget for analysis in predicted)
    assert report.measured_peak <= report.planned_peak <= 1.03 * report.measured_peak


def mixed(net, x):
    x = net.last(net.grouped(net.first(x))).flatten(2)
    return torch.baddbmm(x[..., :6], x, x.mT).sum() + net.linear(x).sum()


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("job", [*JOBS, "mixed"])
def test_flops_are_those_of_torchs_counter(job, inference):
    if job == "mixed":
        first, last = nn.Conv3d(3, 8, 3, 2), nn.ConvTranspose3d(12, 6, 2, 2, groups=3)
        parts = {"grouped": nn.Conv3d(8, 12, 1, groups=4), "linear": nn.Linear(512, 7)}
        model, args = Net(mixed, first=first, last=last, **parts), (torch.randn(2, 3, 9, 9, 9),)
        kwargs = {}
    else:
        model, args, kwargs = JOBS[job]()
    analysis = snugfit.plan(model, args, kwargs, inference=inference)
    with FlopCounterMode(display=False) as counter, torch.set_grad_enabled(not inference):
        model.eval()(*args, **kwargs) if inference else step_of(model, args, kwargs)()

    # It has no formula for the CPU's fused attention.
    counted = (op for op in analysis.plain.ops if not op.family.startswith("attention"))
    assert sum(op.flops for op in counted) == counter.get_total_flops() > 0


def test_measuring_leaves_the_model_and_the_random_state_alone():
    model = nn.Sequential(
        nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.Dropout(), nn.MaxPool2d(3, 2, 1)
    )
    model.append(nn.AdaptiveAvgPool2d(1))
    x = torch.randn(1, 3, 1024, 1024)
    before = [{k: v.clone() for k, v in model.state_dict().items()}, torch.get_rng_state()]
    for budget in "1GiB", "64MiB":
        analysis = snugfit.plan(model, x, budget=budget, measure=True)
        assert (analysis.measured, analysis.untimed) == (True, 0)
    assert analysis.tiles > 1
    assert analysis.planned_peak <= 64 * MiB
    assert_same([dict(model.state_dict()), torch.get_rng_state()], before)


def test_the_peak_names_its_tensors_by_kind_module_and_line():
    with torch.device("meta"):
        model = Net(
            lambda net, x: net.last(net.wide(x).relu()),
            wide=nn.Linear(8, 4096),
            last=nn.Linear(4096, 1),
        )
    peak = snugfit.plan(model, torch.empty(1024, 8, device="meta")).at_plain_peak
    assert peak.by("kind")["weight"] == sum(p.nbytes for p in model.parameters())
    assert peak.by("kind")["input"] == 1024 * 8 * 4
    assert peak.tensors[0].nbytes == 1024 * 4096 * 4
    assert peak.tensors[0].site.source.startswith(__file__)
    assert peak.by("module")["last"] >= 1024 * 4096 * 4


def test_masks_and_layer_drop_are_computed_but_a_branch_on_activations_is_refused():
    def run(net, x, tokens):
        if not (tokens.cumsum(1) > 0).all() or torch.ones(2**19).log().any():
            raise AssertionError
        for layer in net.body:
            x = x if torch.rand([]) < 0.9 else layer(x)
        return x if net.training or x.sum() > 0 else -x

    with torch.device("meta"):
        model, inputs = (
            Net(run, body=stack()),
            (torch.empty(2**14, 32), torch.empty(512, 512).long()),
        )
    assert sum(op.name == "addmm" for op in snugfit.plan(model, inputs).plain.ops) == 4
    with pytest.raises(NotImplementedError, match="needs real data"):
        snugfit.plan(model, inputs, inference=True)


def test_a_wrong_shape_gets_torchs_own_error_however_large_it_is():
    with pytest.raises(RuntimeError, match="channel"):
        snugfit.plan(nn.Conv2d(3, 8, 3), torch.empty(1, 4, 1024, 1024, device="meta"))


def test_fused_layers_have_the_flops_of_their_parts():
    x = torch.randn(4, 50, 64)
    layer = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
    for model in layer, nn.LSTM(64, 96):
        weights = sum(p.numel() for p in model.parameters() if p.dim() == 2)
        attention = 4 * 200 * 50 * 64 * (model is layer)
        assert snugfit.plan(model, x, inference=True).flops == 2 * 200 * weights + attention


def test_a_models_own_caches_and_gradients_are_left_as_they_were():
    model, x = timm.create_model("levit_128s").eval(), torch.randn(1, 3, 224, 224)
    fresh = snugfit.plan(model, x).plain_peak
    snugfit.plan(model, x, inference=True)
    model(x).sum().backward()
    model.train().eval()  # which empties its caches
    assert snugfit.plan(model, x).plain_peak == fresh
    assert all(p.grad is not None for p in model.parameters())


def test_inference_under_autocast_has_no_backward_pass():
    model, x = stack(width=1024), torch.randn(8, 1024)
    with torch.autocast("cpu", torch.bfloat16), torch.no_grad():
        analysis = snugfit.plan(model, x, optimizer="adamw", measure=True)
        real = allocator_peak(lambda: model(x), model, x)
    assert "backward" not in {op.phase for op in analysis.plain.ops}
    assert analysis.plain_peak == pytest.approx(real, rel=0.05)


@pytest.mark.parametrize(
    ("model", "shape", "inference"),
    [
        (nn.TransformerEncoderLayer(128, 4, 256, batch_first=True), (2, 1024, 128), True),
        (nn.TransformerEncoderLayer(128, 4, 2048, batch_first=True), (64, 32, 128), True),
        (Net(lambda net, x: net.rnn(x)[0].sum(), rnn=nn.LSTM(128, 128, 2)), (64, 32, 128), False),
        (Net(lambda net, x: net.body(x).sum(), body=stack(width=512)), (2048, 512), False),
    ],
)
def test_the_workspace_of_fused_kernels_is_estimated(model, shape, inference):
    x = torch.randn(shape)
    predicted = snugfit.plan(model, x, inference=inference).plain_peak
    with torch.set_grad_enabled(not inference):
        step = (lambda: model.eval()(x)) if inference else step_of(model, (x,), {})
        real = allocator_peak(step, model, x)
    assert real <= predicted <= 1.25 * real


def test_the_plain_peak_does_not_depend_on_how_the_input_is_given():
    model, x = nn.Linear(4096, 8), torch.empty(4000, 4096)
    want = snugfit.plan(model, x).plain_peak
    for given in "4000x4096", (4000, 4096), x.to("meta"):
        for methods in None, []:
            assert snugfit.plan(model, given, budget="100MiB", methods=methods).plain_peak == want


def test_a_meta_twin_is_planned_like_the_model():
    def build():
        model = Net(lambda net, x, y: net.body(x + y + net.places), body=stack(width=512))
        model.places = torch.zeros(1024, 512)
        return model, torch.empty(1024, 512)

    model, x = build()
    with torch.device("meta"):
        twin, shape = build()
    optimizer = torch.optim.AdamW(model.parameters())
    want = snugfit.plan(model, (x, x), optimizer=optimizer).plain_peak
    assert snugfit.plan(twin, (shape, shape), optimizer=optimizer).plain_peak == want


def test_guessed_costs_are_named_and_a_line_outside_the_model_is_not():
    model = Net(lambda net, x: checkpoint(net.body, x, use_reentrant=False), body=stack())
    analysis = snugfit.plan(model, torch.randn(64, 32))
    assert "could only be guessed" in repr(analysis)
    assert analysis.flops == 3 * 4 * 2 * 64 * 32 * 32
    assert {op.site.source for op in snugfit.plan(stack(), "64x32").plain.ops} == {""}


@pytest.mark.parametrize(
    ("model", "args", "text"),
    [
        (nn.LazyLinear(4), torch.ones(2, 2), "lazy"),
        (nn.DataParallel(nn.Linear(2, 2)), torch.ones(2, 2), "DataParallel"),
        (nn.Linear(2, 2), {"input": torch.ones(2, 2)}, "kwargs"),
        (nn.Linear(2, 2), torch.ones(2, 2).numpy(), "from_numpy"),
    ],
)
def test_a_likely_mistake_is_named(model, args, text):
    with pytest.raises((TypeError, NotImplementedError), match=text):
        snugfit.plan(model, args)
