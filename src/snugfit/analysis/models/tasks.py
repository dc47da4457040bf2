"""How a model of transformers is called: its inputs by name, and the labels that its loss needs."""

from collections.abc import Sequence
from difflib import get_close_matches
from functools import cached_property
from typing import Any

import torch
from torch import nn

from snugfit.analysis.inputs import Input
from snugfit.analysis.models.subject import Call, Subject, least_batch, meta_tensor
from snugfit.errors import InputError

TARGET_TOKENS = 128  # of the text for a sound or an image
_WHOLE = ("_ids", "label", "labels", "_positions", "_mask", "_thw", "_sizes", "bbox")
_TABLES_OF_POSITIONS = ("wpe", "position_embeddings", "embed_positions", "position_embedding")
_FOR_EACH_SAMPLE = tuple(f"For{of}Classification" for of in ("Sequence", "Image", "Audio", "Video"))
_FOR_EACH_TOKEN = ("LM", "LMHeadModel", "ForTokenClassification", "ForPreTraining", "Generation")


class Transformer(Subject):
    def __init__(self, name: str, module: nn.Module) -> None:
        self._config: Any = module.config
        self._main = str(module.main_input_name)
        # A user's subclass has the head of the class that it comes from.
        own = (c for c in type(module).__mro__ if c.__module__.startswith("transformers."))
        self._head = next(own).__name__
        super().__init__(name, module, self._stated(module))

    def _arguments(self, inputs: Sequence[Input], floating: torch.dtype, training: bool) -> Call:
        given = self._by_name(inputs)
        first = given.get(self._main) or next(iter(given.values()))
        if not first.shape or (first.name == "input_ids" and len(first.shape) < 2):
            raise InputError(
                f"--input {first}: {self.name} expects a batch first, as in --input {self._example}"
            )
        if self._needs_target and "decoder_inputs_embeds" not in given:
            target = given["labels"].shape if "labels" in given else self._target_shape(first)
            given.setdefault("decoder_input_ids", Input(target))
        self._check_lengths(given)
        labels = self._labels(first, given.get("decoder_input_ids")) if training else {}
        # The main input is first, since the largest batch or side is that of the first tensor.
        given = {str(first.name): first, **labels, **given}
        kwargs: dict[str, Any] = {
            name: meta_tensor(item, self._type_of(name, floating)) for name, item in given.items()
        }
        flags = {"use_cache": False, "return_loss": True} if training else {}
        return (), kwargs | {name: on for name, on in flags.items() if name in self._parameters}

    @cached_property
    def _parameters(self) -> list[str]:
        every = self._signature.parameters.values() if self._signature else ()
        return [p.name for p in every if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]

    def _by_name(self, inputs: Sequence[Input]) -> dict[str, Input]:
        """Inputs without a name are the main one, and then the others in forward's order."""
        known = list(dict.fromkeys([self._main, *self._parameters]))
        named = {item.name for item in inputs}
        free = (name for name in known if name not in named)
        found = {}
        for item in inputs:
            name = item.name or next(free, None)
            if name not in known:
                near = get_close_matches(name or "", known, 1)
                raise InputError(
                    f"--input {item}: {self.name} has no such argument. "
                    + (f"Did you mean {near[0]}?" if near else f"It takes {', '.join(known)}.")
                )
            found[str(name)] = item._replace(name=name)
        return found

    def _type_of(self, name: str, floating: torch.dtype) -> torch.dtype:
        if name == "bool_masked_pos":
            return torch.bool
        if name == "labels" and self._has_real_labels:
            return floating
        return torch.int64 if name.endswith(_WHOLE) else floating

    @property
    def _has_real_labels(self) -> bool:
        problem = getattr(self._config, "problem_type", None)
        return self._head.endswith(_FOR_EACH_SAMPLE) and (
            problem in ("regression", "multi_label_classification") or self._config.num_labels == 1
        )

    @property
    def _needs_target(self) -> bool:
        """A classifier on top of a decoder feeds it the input again."""
        reads_input = self._head.endswith(("Classification", "ForQuestionAnswering"))
        return "decoder_input_ids" in self._parameters and not reads_input

    def _target_shape(self, first: Input) -> tuple[int, ...]:
        if first.name in ("input_ids", "inputs_embeds"):
            return first.shape[:2]
        most = getattr(self._config, "max_target_positions", None) or TARGET_TOKENS
        return first.shape[0], min(TARGET_TOKENS, most)

    def _labels(self, first: Input, target: Input | None) -> dict[str, Input]:
        """A head whose loss depends on the data, as a detector's does, gets none."""
        head, batch = self._head, Input(first.shape[:1])
        wanted = dict.fromkeys(("start_positions", "end_positions", "next_sentence_label"), batch)
        if self._has_real_labels:
            wanted["labels"] = Input((first.shape[0], self._config.num_labels))
        elif head.endswith((*_FOR_EACH_SAMPLE, "ForMultipleChoice", "ForNextSentencePrediction")):
            wanted["labels"] = batch
        elif head.endswith("ForSemanticSegmentation"):
            wanted["labels"] = Input((first.shape[0], *first.shape[2:]))
        elif target and head.endswith((*_FOR_EACH_TOKEN, "EncoderDecoderModel", "MarianMTModel")):
            wanted["labels"] = Input(target.shape)
        elif head.endswith(_FOR_EACH_TOKEN) and first.name in ("input_ids", "inputs_embeds"):
            wanted["labels"] = Input(first.shape[:2])
        return {name: item for name, item in wanted.items() if name in self._parameters}

    def _check_lengths(self, given: dict[str, Input]) -> None:
        """A position past the end of its table fails only on real data, so no plan would tell."""
        for name in ("input_ids", "decoder_input_ids"):
            item, table = given.get(name), self._positions.get(name)
            if item and table and item.shape and item.shape[-1] > table[1]:
                raise InputError(
                    f"--input {item._replace(name=name)} does not suit {self.name}: layer "
                    f"{table[0]!r} has positions for at most {table[1]} tokens"
                )

    @cached_property
    def _positions(self) -> dict[str, tuple[str, int]]:
        """Finds, for each kind of token, the layer with their learnt positions, and how many."""
        found = {}
        for path, layer in self.module.named_modules():
            is_table = isinstance(layer, nn.Embedding) and path.endswith(_TABLES_OF_POSITIONS)
            if is_table and not any(word in path for word in ("vision", "visual", "audio")):
                assert isinstance(layer, nn.Embedding)
                # BART's table begins with two unused rows, and RoBERTa's with its padding.
                unused = getattr(layer, "offset", 0) or (layer.padding_idx or -1) + 1
                is_target = self._needs_target and "decoder" in path.split(".")
                found[f"{'decoder_' * is_target}input_ids"] = path, layer.num_embeddings - unused
        return found

    def _stated(self, module: nn.Module) -> list[Input]:
        config = getattr(self._config, "encoder", None) or self._config
        if self._main == "input_features" and hasattr(config, "max_source_positions"):
            bins = getattr(config, "num_mel_bins", None)
            return [Input((1, bins, 2 * config.max_source_positions))] if bins else []
        if self._main != "pixel_values":
            return []
        if size := (getattr(config, "pretrained_cfg", None) or {}).get("input_size"):
            return [Input((least_batch(module), *size))]
        size = getattr(config, "image_size", None)
        if not size or hasattr(config, "num_frames"):
            return []
        sides = (size, size) if isinstance(size, int) else tuple(size)
        return [Input((1, getattr(config, "num_channels", 3), *sides))]

    @property
    def _example(self) -> str:
        examples = {"pixel_values": "8x3x224x224", "input_values": "8x16000", "input_ids": "8x512"}
        return examples.get(self._main, f"{self._main}=SHAPE")
