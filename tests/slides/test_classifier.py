"""The model of the commands, beside plain PyTorch and plain timm."""

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from slide_files import PINK, glass, stained
from studies import model_of, whole
from tiles import assert_close, float64
from twins import state_of

import snugfit
from snugfit.errors import InputError
from snugfit.slides.study.models.linear_probe import fit_head
from snugfit.slides.study.models.lora import add_adapters, merged


@pytest.fixture
def slide(tmp_path):
    pixels = glass(900, 800)
    pixels[30:400, 30:450] = stained(PINK, 420, 370)
    pixels[600:780, 650:880] = stained(PINK, 230, 180, seed=1)
    Image.fromarray(pixels).save(tmp_path / "a.png")
    return snugfit.slides.open(tmp_path / "a.png").masked().augmented(0)


def weighted(model, labels):
    return model.task.weighted(labels[:, None].double().numpy())


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        pytest.param("test_resnet", {}, marks=pytest.mark.slow),
        ("test_vit", {"pool": "attention"}),
        pytest.param("test_resnet", {"pool": "max"}, marks=pytest.mark.slow),
        pytest.param("test_resnet", {"pool": "attention", "norm": "live"}, marks=pytest.mark.slow),
        pytest.param("test_convnext", {"freeze": ("stem",)}, marks=pytest.mark.slow),
        pytest.param("test_efficientnet", {}, marks=pytest.mark.slow),
    ],
)
def test_tiled_on_a_slide_it_is_plain_pytorch_on_the_pixels(name, settings, slide):
    def step(model, pixels, tissue):
        output = model(pixels, tissue.double())
        output.square().sum().backward()
        with torch.no_grad():
            return output.detach(), state_of(model), model(pixels, tissue.double(), "map")

    with float64():
        pixels, tissue = (plain := model_of(name, **settings)).inputs(slide).values()
        want = step(plain, whole(pixels), tissue)
        fitted = snugfit.fit(model_of(name, **settings), "42MiB" if plain.patch else "56MiB")
        assert_close(step(fitted, pixels, tissue), want)
    assert snugfit.report(fitted).tiles > 1
    snugfit.release(fitted)
    assert any(p.grad is not None and p.grad.any() for p in fitted.encoder.parameters())


@pytest.mark.parametrize(
    ("name", "pool"),
    [("test_resnet", "avg"), ("test_resnet", "max"), ("test_convnext", "avg"), ("test_vit", "avg")],
)
def test_plain_timm_gives_the_same_logits_with_its_weights(name, pool):
    model, image = model_of(name, pool=pool).eval(), torch.rand(1, 3, 160, 160)
    fit_head(model, torch.randn(12, model.head.in_features), weighted(model, torch.arange(12) % 3))
    plain = timm.create_model(name, num_classes=3, global_pool=None if model.patch else pool)
    plain.load_state_dict(model.for_timm())
    want = plain.eval()((image - model.mean) / model.std)
    torch.testing.assert_close(model(image, torch.ones(1, 1, 1, 1)), want, rtol=1e-4, atol=1e-4)


def test_the_map_averages_to_the_logits(slide):
    model = model_of("test_resnet", pool="attention").eval()
    pixels, tissue = model.inputs(slide).values()
    *logits, weights = model(whole(pixels), tissue, "map")
    pooled = (torch.stack(logits) * weights).sum((1, 2))
    torch.testing.assert_close(pooled, model(whole(pixels), tissue)[0])


def test_only_patches_on_the_mask_are_encoded(slide):
    patches = model_of("test_vit").inputs(slide)["pixels"]
    tissue = (whole(patches) != 1).any(1).sum().item()
    assert len(whole(patches)) < 0.8 * np.prod(np.ceil(np.divide(slide.shape[2:], 160)))
    assert tissue == pytest.approx(
        (whole(slide.on_canvas(999, 999)) != 1).any(1).sum().item(), 0.01
    )


def test_the_head_is_scikit_learns_logistic_regression():
    from sklearn.linear_model import LogisticRegression

    model, labels = model_of("test_resnet"), torch.arange(60) % 3
    features = torch.randn(60, model.head.in_features) + labels[:, None]
    fit_head(model, features, weighted(model, labels))
    rows = (features - model.centre) / model.spread
    theirs = LogisticRegression(C=5 / rows.shape[1], tol=1e-8).fit(rows, labels)
    np.testing.assert_allclose(model.head.weight.detach(), theirs.coef_, atol=1e-3)


def test_frozen_norms_stay_frozen_in_training_mode():
    for norm, is_live in ("frozen", False), ("live", True):
        assert model_of("test_resnet", norm=norm).eval().train().encoder.bn1.training is is_live


def test_freezing():
    encoder = model_of("test_resnet", freeze=("layer[12]", "bn1.weight")).encoder
    frozen = {name for name, p in encoder.named_parameters() if not p.requires_grad}
    assert {name.partition(".")[0] for name in frozen} == {"layer1", "layer2", "bn1"}
    assert "bn1.bias" not in frozen
    with pytest.raises(InputError, match=r"matches nothing.*layer4"):
        model_of("test_resnet", freeze=("blocks",))


def positions(model, slides):
    """Returns the features and the weights of the positions of all the slides together."""
    rows, tissues = [], []
    for slide in slides:
        pixels, tissue = model.inputs(slide).values()
        pixels = (whole(pixels) - model.mean) / model.std
        found = (
            model.encoder(pixels).T if model.patch else model.encoder.forward_features(pixels)[0]
        )
        rows.append(found.flatten(1))
        tissues.append(tissue.flatten().double())
    features, tissue = torch.cat(rows, 1), torch.cat(tissues)
    if attention := model.attention:
        image = features[None, :, :, None]
        gated = attention.content(image).tanh() * attention.gate(image).sigmoid()
        tissue = tissue * attention.score(gated).flatten().exp()
    return features, tissue


@pytest.mark.parametrize(
    ("name", "pool", "count"),
    [
        ("test_vit", "attention", 2),
        pytest.param("test_vit", "avg", 3, marks=pytest.mark.slow),
        pytest.param("test_resnet", "max", 2, marks=pytest.mark.slow),
        pytest.param("test_resnet", "attention", 8, marks=[pytest.mark.slow, pytest.mark.slowest]),
    ],
)
def test_a_bag_has_the_gradient_of_one_pooling_in_the_budget_of_one_slide(
    name, pool, count, tmp_path
):
    slides = []
    for number in range(count):
        pixels = stained(PINK, 320 + 32 * (number % 2), 320, number)
        pixels[100 + 20 * number :, :120] = 240
        Image.fromarray(pixels).save(tmp_path / f"{number}.png")
        slides.append(snugfit.slides.open(tmp_path / f"{number}.png").masked())
    with float64():
        features, weights = positions(plain := model_of(name, pool=pool), slides)
        pooled = (
            features[:, weights > 0].amax(1)
            if pool == "max"
            else features @ weights / weights.sum()
        )
        (want := plain.head(pooled[None])).square().sum().backward()
        fitted = snugfit.fit(model_of(name, pool=pool), budget := 24 * 2**20)
        inputs = {k: v.double() if "tissue" in k else v for k, v in fitted.inputs(*slides).items()}
        (found := fitted(**inputs)).square().sum().backward()
    report = snugfit.report(fitted)
    snugfit.release(fitted)
    assert report.measured_peak <= budget < report.plain_peak / count
    assert_close((found.detach(), state_of(fitted)), (want.detach(), state_of(plain)))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["test_vit", "test_resnet"])
def test_adapters_change_nothing_at_first_and_merge_exactly(name):
    model, image = model_of(name).eval(), (torch.rand(1, 3, 160, 160), torch.ones(1, 1, 1, 1))
    before = model(*image)
    add_adapters(model.encoder, 2)
    assert torch.equal(model(*image), before)
    trained = [(key, p) for key, p in model.encoder.named_parameters() if p.requires_grad]
    assert all("lora_" in key for key, _ in trained)
    for _, parameter in trained:
        torch.nn.init.normal_(parameter, std=0.05)
    (plain := model_of(name).eval()).load_state_dict(merged(model.state_dict()))
    assert not torch.allclose(model(*image), before, atol=1e-3)
    torch.testing.assert_close(plain(*image), model(*image), rtol=1e-4, atol=1e-5)
