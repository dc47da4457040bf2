"""`snugfit.save`: writes a model as safetensors, piece by piece."""

import copy
import os
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from snugfit.checkpoint.buffers import is_pretrained
from snugfit.checkpoint.folders import SHARD_BYTES, write_folder
from snugfit.checkpoint.layout import SUFFIX
from snugfit.checkpoint.quantised import flattened
from snugfit.checkpoint.shards import listed
from snugfit.checkpoint.state import scales_in, state_of, ties_in
from snugfit.checkpoint.writing import write_tensors
from snugfit.distributed.parallel.shards import sharding_of
from snugfit.engine.options import module_of
from snugfit.errors import InputError, UnsupportedError
from snugfit.fitting import active

_OTHER_FORMATS = (".bin", ".ckpt", ".gguf", ".json", ".pt", ".pth")


@active.outside()
def save(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Writes the weights of `model` piece by piece. A failure leaves any earlier save whole.

    Args:
        path: a file if it ends in .safetensors. Otherwise a folder in the hub's layout, with
            shards of 5 GB, and with config.json if the model is one of transformers'.
    """
    module, target = module_of("model", model), Path(path).expanduser()
    state = state_of(module)
    if empty := [name for name, tensor in state.items() if tensor.is_meta]:
        raise InputError(
            f"there is nothing to save in {listed(empty)}: they are on the meta device"
        )
    if shards := [name for name, tensor in state.items() if sharding_of(tensor)]:
        raise UnsupportedError(
            f"this rank has only some rows of {listed(shards)}. Use snugfit.distributed.save, or "
            "full_state_dict."
        )
    kept, scales = {names[0] for names in ties_in(state)}, scales_in(state)
    tensors, metadata = flattened({k: it for k, it in state.items() if scales.get(k, k) in kept})
    if target.is_dir() or not (target.exists() or target.suffix in (SUFFIX, *_OTHER_FORMATS)):
        describe = partial(_describe, module)
        write_folder(target, tensors, describe, shard_bytes=SHARD_BYTES, metadata=metadata)
    elif target.suffix == SUFFIX:
        target.parent.mkdir(parents=True, exist_ok=True)
        write_tensors(target.resolve(), tensors, metadata)
    else:
        raise InputError(f"cannot save to {target}: give a folder, or a name that ends in {SUFFIX}")


def _describe(model: Any, folder: Path) -> None:
    if is_pretrained(model):
        config = copy.deepcopy(model.config)
        config.architectures, config.dtype = [type(model).__name__], model.dtype
        config.save_pretrained(folder)
        if model.can_generate():
            model.generation_config.save_pretrained(folder)
