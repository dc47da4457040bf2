"""Low-rank adapters (Hu et al., 2021). They start at zero, and so change no prediction."""

from collections.abc import Mapping

from torch import Tensor, nn

from snugfit.errors import InputError

_BASE = ".base_layer."


def add_adapters(encoder: nn.Module, rank: int) -> None:
    """Gives adapters to the linear layers and convolutions that train, and freezes all else."""
    import peft  # slow to import

    names = [
        name
        for name, layer in encoder.named_modules()
        if type(layer) is nn.Linear or (type(layer) is nn.Conv2d and layer.groups == 1)
        if layer.weight.requires_grad
    ]
    if not names:
        raise InputError(
            "--lora: the encoder has no linear layer or convolution that is not frozen"
        )
    # A list would also match each name as a suffix of others.
    pattern = "|".join(name.replace(".", r"\.") for name in names)
    config = peft.LoraConfig(r=rank, lora_alpha=rank, target_modules=pattern)
    peft.inject_adapter_in_model(config, encoder)


def merged(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Returns a model's state as that of one with no adapters, and the same outputs."""
    plain = {}
    for key, tensor in state.items():
        layer, is_adapted, part = key.partition(_BASE)
        if is_adapted and part == "weight":
            down, up = (state[f"{layer}.lora_{side}.default.weight"].flatten(1) for side in "AB")
            tensor = tensor + (up @ down).view(tensor.shape)
        if ".lora_" not in key:
            plain[key.replace(_BASE, ".")] = tensor
    return plain
