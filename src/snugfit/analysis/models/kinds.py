"""Tells from a module how it is called."""

import sys

from torch import nn

from snugfit.analysis.inputs import Input
from snugfit.analysis.models.subject import Subject, least_batch
from snugfit.analysis.models.tasks import Transformer


def subject_of(module: nn.Module, name: str | None = None) -> Subject:
    """Returns the subject for a module, which is neither copied nor changed."""
    name = name or type(module).__name__
    transformers, peft = sys.modules.get("transformers"), sys.modules.get("peft")
    if peft and isinstance(module, peft.PeftModel):
        base, has_prompts = module.get_base_model(), module.active_peft_config.is_prompt_learning
        if hasattr(base, "main_input_name") and not has_prompts:
            module = base  # its adapters are in its layers
    if transformers and isinstance(module, transformers.PreTrainedModel):
        return Transformer(name, module)
    stated = getattr(module, "pretrained_cfg", None)  # by timm
    size = stated.get("input_size") if isinstance(stated, dict) else None
    return Subject(name, module, [Input((least_batch(module), *size))] if size else [])
