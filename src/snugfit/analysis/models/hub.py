"""`hf:NAME_OR_FOLDER`: one of transformers' own classes, made from a configuration alone."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from importlib import import_module
from typing import Any
from unittest import mock

from snugfit.analysis.models.failures import cause, library
from snugfit.analysis.models.hub_config import read_config
from snugfit.analysis.models.subject import Subject
from snugfit.analysis.models.tasks import Transformer
from snugfit.capture.weightless import built_on_meta, settled
from snugfit.errors import InputError

# For a configuration that names no class, the first that its model has. An encoder such as BERT
# has a causal head too, which is not what it is known for.
_TASKS = (
    "SEQ_TO_SEQ_CAUSAL_LM",
    "SPEECH_SEQ_2_SEQ",
    "MASKED_LM",
    "IMAGE_TEXT_TO_TEXT",
    "CAUSAL_LM",
    "ZERO_SHOT_IMAGE_CLASSIFICATION",
    "IMAGE_CLASSIFICATION",
    "CTC",
    "AUDIO_CLASSIFICATION",
)


def load_hub(name: str) -> Subject:
    spec = f"hf:{name}"
    transformers = library("transformers", spec)
    file, fields = read_config(name)
    config_class = _config_class(transformers, file, fields)
    try:
        with _without_hub_kernels():
            config = config_class.from_dict(dict(fields))
            model_class = class_for(transformers, file, fields, config)
            module = built_on_meta(lambda: model_class._from_config(config))
    except InputError:
        raise
    except Exception as error:
        kind = fields["model_type"]
        raise InputError(f"{file} does not describe a {kind} model: {cause(error)}") from error
    if fields.get("auto_map"):
        warnings.warn(
            f"the code that {file} names in auto_map is not run; this plan is of transformers' "
            f"own {model_class.__name__}",
            stacklevel=2,
        )
    return Transformer(spec, settled(module))


def _config_class(transformers: Any, file: str, fields: dict[str, Any]) -> Any:
    kind, known = fields.get("model_type"), transformers.CONFIG_MAPPING
    if isinstance(kind, str) and kind in known:
        return known[kind]
    _refuse_hub_code(file, fields)
    if not isinstance(kind, str):
        found = "missing" if kind is None else repr(kind)[:40]
        raise InputError(f'{file}: model_type is {found}; expected a name such as "llama"')
    near = " or ".join(get_close_matches(kind.lower(), known.keys()))
    raise InputError(
        f"{file}: model_type is {kind[:40]!r}, which transformers {transformers.__version__} does "
        f"not have. {f'Did you mean {near}? ' if near else ''}A new model needs a new transformers."
    )


def class_for(transformers: Any, file: str, fields: dict[str, Any], config: Any) -> Any:
    """Returns the class that `fields` names, or else the one that the model is known for."""
    names = fields.get("architectures") or []
    for name in names:
        found = getattr(transformers, name, None)
        is_model = isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)
        if is_model and isinstance(config, found.config_class):  # type: ignore[union-attr]
            return found
    if names:
        _refuse_hub_code(file, fields)
    # Old configurations have names that are gone, such as LLaMAForCausalLM.
    heads = [f"For{name.rpartition('For')[2]}" for name in names if "For" in name]
    tables = [name for name in dir(transformers) if name.startswith("MODEL_FOR_") and heads]
    for found in _classes(transformers, config, tables):
        if found.__name__.endswith(tuple(heads)):
            return found
    tasks = ("CAUSAL_LM", *_TASKS) if getattr(config, "is_decoder", False) else _TASKS
    tables = [*(f"MODEL_FOR_{task}_MAPPING" for task in tasks), "MODEL_MAPPING"]
    if (found := next(_classes(transformers, config, tables), None)) is None:
        raise InputError(f"{file}: architectures is {names}; expected a class of transformers")
    if names:
        warnings.warn(
            f"{file}: architectures has {names[0]}, which is no {config.model_type} class of "
            f"transformers; {found.__name__} is used",
            stacklevel=2,
        )
    return found


def _classes(transformers: Any, config: Any, tables: list[str]) -> Iterator[Any]:
    """Finds the classes that the Auto classes behind these tables would make."""
    for name in tables:
        table = getattr(transformers, name)
        if type(config) in table:
            found = table[type(config)]
            yield found[0] if isinstance(found, tuple) else found


def _refuse_hub_code(file: str, fields: dict[str, Any]) -> None:
    if code := fields.get("auto_map"):
        named = ", ".join(map(str, code.values())) if isinstance(code, dict) else str(code)
        raise InputError(
            f"{file}: this model needs the code that auto_map names ({named[:200]}), and snugfit "
            "runs no code from a model hub. If you trust it, make the model in a function of "
            "your own, and plan file.py:function."
        )


@contextmanager
def _without_hub_kernels() -> Iterator[None]:
    """Some constructors download a kernel and import it, if the `kernels` package is there."""
    refusal = FileNotFoundError("snugfit runs no code from a model hub")
    kernels = import_module("transformers.integrations.hub_kernels")
    with mock.patch.object(kernels, "get_kernel_hub", side_effect=refusal, create=True):
        yield
