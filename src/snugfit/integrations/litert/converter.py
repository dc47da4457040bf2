"""All that is asked of LiteRT's converter, its quantiser and its interpreter."""

import warnings
from collections.abc import Sequence

import numpy as np
import torch

from snugfit.embedded.network import Array
from snugfit.integrations.litert.samples import Samples

try:
    import litert_torch
    from ai_edge_litert.interpreter import Interpreter
    from ai_edge_quantizer import calibrator, qtyping, quantizer, recipe_manager
    from ai_edge_quantizer.utils.qsv_utils import min_max_update
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        'converting a module needs litert-torch. In a clone of snugfit: pip install ".[litert]"',
        name=error.name,
    ) from error

_SIGNATURE = "serving_default"
_WITH_FILTERS = "CONV_2D", "FULLY_CONNECTED"  # the quantiser gives no others fewer than 8 bits


def converted(module: torch.nn.Module, inputs: Samples) -> bytes:
    """Returns a module as a float32 `.tflite` file."""
    shown, litert_torch.config.show_progress = litert_torch.config.show_progress, False
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*_flat_weights")  # of torch's own recurrent layers
            return bytes(litert_torch.convert(module, inputs).model_content())
    finally:
        litert_torch.config.show_progress = shown


def quantized(content: bytes, runs: Sequence[Samples], activations: int, weights: int) -> bytes:
    """Returns a float32 file with activations and weights of so many bits."""
    recipe, ops = recipe_manager.RecipeManager(), qtyping.TFLOperationName
    recipe.add_static_config(".*", ops.ALL_SUPPORTED, activations, 8)
    for op in _WITH_FILTERS if weights != 8 else ():
        recipe.add_static_config(".*", ops[op], activations, weights)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*experimental_preserve_all_tensors")
        # Its default is a moving average, which forgets all but the last few dozen samples.
        ranges = calibrator.Calibrator(content, num_threads=1, qsv_update_func=min_max_update)
        ranges.calibrate({_SIGNATURE: [*map(_arguments, runs)]}, recipe)
        result = quantizer.Quantizer(content, recipe.get_quantization_recipe()).quantize(
            ranges.get_model_qsvs(), enable_progress_bar=False, enable_progress_report=False
        )
    return bytes(result.quantized_model)


def interpreted(content: bytes, runs: Sequence[Samples]) -> list[Array]:
    """Returns each output of a float32 file, with one more axis in front for the runs."""
    runner = Interpreter(model_content=content).get_signature_runner(_SIGNATURE)
    results = [runner(**_arguments(inputs)) for inputs in runs]
    return [np.stack([it[f"output_{at}"] for it in results]) for at in range(len(results[0]))]


def _arguments(inputs: Samples) -> dict[str, Array]:
    narrowed = (it.int() if it.dtype == torch.int64 else it for it in inputs)  # as it converts them
    return {f"args_{at}": it.numpy() for at, it in enumerate(narrowed)}
