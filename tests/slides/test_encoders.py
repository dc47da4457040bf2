"""Encoders from folders and from the hub, beside their own libraries' preprocessing."""

import json
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer

import huggingface_hub
import pytest
import timm
import torch
from PIL import Image
from slide_files import texture
from studies import save_for_timm
from torchvision.transforms.functional import to_tensor

from snugfit.errors import InputError
from snugfit.slides.study.models.classifier import PatchEncoder
from snugfit.slides.study.models.encoders import build_encoder, create_encoder
from snugfit.slides.study.models.sources import find_model

COLOURS = {"mean": (0.7, 0.5, 0.6), "std": (0.2, 0.3, 0.1)}
PICTURE = Image.fromarray(texture(32, 32))


def features_from(folder, *options):
    """Returns the features of the picture, which an encoder that is built again must give too."""
    encoder = create_encoder(find_model(str(folder)), *options)
    model, twin = PatchEncoder(encoder).eval(), PatchEncoder(build_encoder(encoder.architecture))
    twin.load_state_dict(model.state_dict())
    assert str(folder) not in repr(encoder.architecture)
    assert encoder.architecture.patch == [32, 32]
    found, again = (it.eval()(to_tensor(PICTURE)[None]) for it in (model, twin))
    assert torch.equal(found, again)
    assert found.shape == (1, encoder.architecture.width)
    return found


def saved(folder, stated, **unstated):
    model = timm.create_model("test_vit", num_classes=0, img_size=32, **stated, **unstated).eval()
    save_for_timm(folder, model, stated, **COLOURS)
    pixels = (to_tensor(PICTURE).permute(1, 2, 0) - torch.tensor(COLOURS["mean"])) / torch.tensor(
        COLOURS["std"]
    )
    return model(pixels.permute(2, 0, 1)[None])


def test_a_folder_of_timm_has_its_own_colours_size_and_scale(tmp_path):
    torch.testing.assert_close(saved(tmp_path, {"depth": 1}), features_from(tmp_path))
    assert find_model(str(tmp_path)).mpp is None
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"mpp": 0.25}))
    assert find_model(f"local-dir:{tmp_path}").mpp == 0.25


def test_a_published_model_gets_what_its_card_says(tmp_path):
    stated = {"depth": 1, "global_pool": "", "reg_tokens": 4, "mlp_ratio": 4}
    layers = {"mlp_layer": timm.layers.SwiGLUPacked, "act_layer": torch.nn.SiLU}
    tokens = saved(folder := tmp_path / "Virchow2", stated, **layers)
    want = torch.cat([tokens[:, 0], tokens[:, 5:].mean(1)], 1)
    torch.testing.assert_close(features_from(folder), want)
    assert find_model(str(folder)).mpp == 0.5


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["dinov2", "vit", "resnet", "clip"])
def test_a_folder_of_transformers_gives_what_its_processor_and_model_do(kind, tmp_path):
    import transformers

    small = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    vit = small | {"image_size": 32, "patch_size": 8, "intermediate_size": 16}
    fields = {
        "resnet": {"embedding_size": 8, "hidden_sizes": [8], "depths": [1]},
        "clip": {"vision_config": vit, "text_config": small | {"intermediate_size": 16}},
    }
    config = transformers.AutoConfig.for_model(kind, **fields.get(kind, vit))
    (model := transformers.AutoModel.from_config(config).eval()).save_pretrained(tmp_path)
    colours = {f"image_{name}": values for name, values in COLOURS.items()}
    sizes = {"size": {"shortest_edge": 32}, "crop_size": {"height": 32, "width": 32}}
    (processor := transformers.BitImageProcessor(**sizes, **colours)).save_pretrained(tmp_path)
    output = getattr(model, "vision_model", model)(**processor(PICTURE, return_tensors="pt"))
    want = output.last_hidden_state[:, 0] if kind == "vit" else output.pooler_output.flatten(1)
    torch.testing.assert_close(features_from(tmp_path), want, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("code", "told"), [("GatedRepo", "it is gated"), ("RepoNotFound", "no such model")]
)
def test_a_gated_model_gets_the_hubs_reason_and_how_to_log_in(code, told, monkeypatch):
    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(401)
            self.send_header("X-Error-Code", code)
            self.send_header("X-Error-Message", "Only members may enter.")
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        own = {"endpoint": f"http://127.0.0.1:{server.server_port}", "token": False}
        download = partial(huggingface_hub.hf_hub_download, **own)
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
        try:
            with pytest.raises(InputError, match=f"{told}.*Only members may enter.*hf auth login"):
                find_model("hf-hub:lab/encoder")
        finally:
            server.shutdown()


def test_what_is_no_model_is_named(tmp_path):
    for name, cause in ("resnet19", "timm has no such"), (tmp_path, "no config.json"):
        with pytest.raises(InputError, match=cause):
            find_model(str(name))
