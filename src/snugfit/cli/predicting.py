"""The options of `snugfit plan`, `ops` and `devices`. They import what they need when they run."""

import argparse
from typing import Any

from snugfit.cli.emitting import add_memory_options
from snugfit.cli.values import add_command, budget, path, size

_MODELS = (
    "timm:NAME, hf:NAME_OR_FOLDER, package.module:function, file.py:function, FILE.pt2 or "
    "FILE.tflite"
)
_METHODS = ("offload", "recompute", "tile")


def add_commands(parent: Any) -> None:
    def command(name: str, summary: str, usage: str | None = None) -> Any:
        added = add_command(parent, name, "predicting_commands", summary, usage)
        added.add_argument("--json", action="store_true", help="print one JSON object")
        return added

    summary = "predict the memory and the time of a step, without running it"
    _add_planning(command("plan", summary, "snugfit plan MODEL [--input SHAPE] [options]"))

    summary = "list the known ops; or those of a model, and what blocks it"
    ops = command("ops", summary, "snugfit ops [MODEL] [--input SHAPE] [options]")
    _add_step(ops, _MODELS)
    ops.add_argument("--tflite", action="store_true", help="list TFLite's ops in place of ATen's")

    devices = command("devices", "list this machine's devices with their speeds, and the presets")
    devices.add_argument("--recalibrate", action="store_true", help="measure them again")


def _add_step(parser: argparse.ArgumentParser, models: str) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", nargs="?", help=models)
    shapes = "such as 1x3x224x224 or labels=8x1024:int64; one for each tensor"
    add("--input", metavar="SHAPE", action="append", nargs="+", help=shapes)
    devices = "cpu (the default), cuda, a preset such as h100, or a TOML file"
    add("--device", help=f"{devices}; for a .tflite, cortex-m4 by default")
    add("--dtype", metavar="TYPE", help="of weights and inputs, such as bf16 (default: their own)")
    add("--inference", action="store_true", help="the forward pass alone, in eval mode")
    add("--config", metavar="FILE.toml", type=path, help="for a .tflite, the settings of emit")


def _add_planning(parser: argparse.ArgumentParser) -> None:
    _add_step(parser, f"{_MODELS}; or a saved PLAN.json")
    # These have no defaults here, so that a saved plan can tell which were given.
    parser.add_argument("--optimizer", metavar="NAME", help="such as adamw or sgd (default: none)")
    add = parser.add_argument_group("fine-tuning a model of transformers").add_argument
    add("--lora", type=int, metavar="RANK", help="train only adapters, on all linear layers")
    add("--quantization", type=str.lower, choices=["nf4", "fp4", "int8"], help="by bitsandbytes")
    add = parser.add_argument_group("memory").add_argument
    add("--budget", type=budget, help="such as 8GiB; auto (the default for PyTorch) or min")
    add("--methods", type=_methods, metavar="LIST", help="of offload,recompute,tile, or none")
    add("--host-budget", type=size, metavar="SIZE", help="the most pinned RAM to use beside a GPU")
    add("--disk-budget", type=size, metavar="SIZE", help="the most disk to use; 0 for none")
    add_memory_options(parser, "memory of a .tflite model")
    add = parser.add_argument_group("further questions").add_argument
    add("--sweep", action="store_true", help="time against budget")
    sizes = ["batch", "context", "side"]
    add("--largest", type=str.lower, choices=sizes, help="the largest input that fits")
    add("--measure", action="store_true", help="time the kernels, on a real device")
    add = parser.add_argument_group("files").add_argument
    add("--html", metavar="FILE", type=path, help="a report that works offline")
    add("--dot", metavar="FILE", type=path, help="the graph, for Graphviz")
    add("--save", metavar="FILE", type=path, help="the plan, which MODEL can name later")


def _methods(text: str) -> list[str]:
    words = text.lower().replace(",", " ").split()
    if words in (["none"], ["all"]):
        return list(_METHODS) if words == ["all"] else []
    if not words or not set(words) <= set(_METHODS):
        raise argparse.ArgumentTypeError(f"{text!r}: expected any of {','.join(_METHODS)}, or none")
    return words
