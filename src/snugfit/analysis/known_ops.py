"""What can be done with an op, from the table of rules and from torch's dispatcher."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from snugfit.capture import survey
from snugfit.capture.operators import Treatment, describe
from snugfit.capture.rules import RULES
from snugfit.capture.rules.table import rule_for
from snugfit.reports.ops import OpRow

# `snugfit emit` reads .tflite files. These are the ops there that do the work of torch's.
EMITTED_AS_C = {
    **{name: name.upper() for name in ("add", "sub", "mul", "maximum", "minimum", "mean", "sum")},
    **{name: name.upper() for name in ("relu", "leaky_relu", "tanh", "elu", "gelu")},
    **{name: name.upper() for name in ("abs", "neg", "sign", "floor", "ceil", "round", "cumsum")},
    **{name: name.upper() for name in ("sqrt", "rsqrt", "exp", "log", "sin", "cos", "atan2")},
    **{name: name.upper() for name in ("div", "pow", "logical_and", "logical_or", "logical_not")},
    **{"eq": "EQUAL", "ne": "NOT_EQUAL", "lt": "LESS", "le": "LESS_EQUAL"},
    **{"gt": "GREATER", "ge": "GREATER_EQUAL", "all": "REDUCE_ALL", "any": "REDUCE_ANY"},
    **{"bmm": "BATCH_MATMUL", "embedding": "EMBEDDING_LOOKUP", "index_select": "GATHER"},
    **{"_log_softmax": "LOG_SOFTMAX", "native_layer_norm": "RSQRT", "where": "SELECT_V2"},
    **dict.fromkeys(("addmm", "mm"), "FULLY_CONNECTED"),
    "_prelu_kernel": "PRELU",
    "_softmax": "SOFTMAX",
    "amax": "REDUCE_MAX",
    "amin": "REDUCE_MIN",
    "argmax": "ARG_MAX",
    "argmin": "ARG_MIN",
    "avg_pool2d": "AVERAGE_POOL_2D",
    "cat": "CONCATENATION",
    "constant_pad_nd": "PADV2",
    "convolution": "CONV_2D",
    "hardswish": "HARD_SWISH",
    "hardtanh": "RELU6",
    "max_pool2d_with_indices": "MAX_POOL_2D",
    "sigmoid": "LOGISTIC",
    "stack": "PACK",
    "upsample_bilinear2d": "RESIZE_BILINEAR",
    "upsample_nearest2d": "RESIZE_NEAREST_NEIGHBOR",
}


def known_ops() -> list[OpRow]:
    """ATen's kernels, and other ops that have a rule. One in place goes by its plain form."""
    overloads: dict[str, list[Any]] = defaultdict(list)
    for op in survey.operators():
        name = survey.name_of(op)
        if (op.namespace == "aten" or name in RULES) and _computes(op):
            overloads[name].append(op)
    plain = (name for name in overloads if not (name.endswith("_") and name[:-1] in overloads))
    return [row_of(name, overloads[name]) for name in sorted(plain, key=by_name)]


def row_of(name: str, overloads: Iterable[Any]) -> OpRow:
    """What is not an operator, such as a custom autograd.Function, has no overloads."""
    ops = list(filter(survey.is_operator, overloads))
    recorded = [op for op in ops if describe(op, "cpu").treatment is not Treatment.OPAQUE]
    rule = next(filter(None, map(rule_for, recorded)), None)
    return OpRow(
        name,
        devices=tuple(sorted({device for op in ops for device in survey.devices_of(op)})),
        tiled=rule is not None,
        recomputed=any(describe(op, "cpu").replayable for op in recorded),
        emitted=name in EMITTED_AS_C,
        rule=rule.summary if rule else "",
    )


def by_name(name: str) -> tuple[str, str]:
    return name.strip("_").lower(), name


def _computes(op: Any) -> bool:
    """Returns False for a view, and for an op that stands for others."""
    treatments = {describe(op, device).treatment for device in survey.devices_of(op)}
    return bool(treatments & {Treatment.KERNEL, Treatment.OPAQUE})
