"""The ops of TFLite Micro, and why some ops have no kernel here."""

import tflite

from snugfit.embedded.kernels import FOLDINGS, LOWERINGS
from snugfit.embedded.tflite.limits import Total
from snugfit.embedded.tflite.records import CALLS
from snugfit.embedded.tflite.variables import RESOLVED

NO_KERNEL = "snugfit has no kernel for it"

MICRO_BUILT_IN = frozenset(
    """
    ABS ADD ADD_N ARG_MAX ARG_MIN ASSIGN_VARIABLE AVERAGE_POOL_2D BATCH_MATMUL BATCH_TO_SPACE_ND
    BROADCAST_ARGS BROADCAST_TO CALL_ONCE CAST CEIL CONCATENATION CONV_2D COS CUMSUM
    DEPTHWISE_CONV_2D DEPTH_TO_SPACE DEQUANTIZE DIV DYNAMIC_UPDATE_SLICE ELU EMBEDDING_LOOKUP EQUAL
    EXP EXPAND_DIMS FILL FLOOR FLOOR_DIV FLOOR_MOD FULLY_CONNECTED GATHER GATHER_ND GREATER
    GREATER_EQUAL HARD_SWISH IF L2_NORMALIZATION L2_POOL_2D LEAKY_RELU LESS LESS_EQUAL LOG
    LOGICAL_AND LOGICAL_NOT LOGICAL_OR LOGISTIC LOG_SOFTMAX MAXIMUM MAX_POOL_2D MEAN MINIMUM
    MIRROR_PAD MUL NEG NOT_EQUAL PACK PAD PADV2 PRELU QUANTIZE READ_VARIABLE REDUCE_ALL REDUCE_MAX
    REDUCE_MIN RELU RELU6 RESHAPE RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR REVERSE_V2 ROUND RSQRT
    SELECT_V2 SHAPE SIN SLICE SOFTMAX SPACE_TO_BATCH_ND SPACE_TO_DEPTH SPLIT SPLIT_V SQRT SQUARE
    SQUARED_DIFFERENCE SQUEEZE STRIDED_SLICE SUB SUM SVDF TANH TRANSPOSE TRANSPOSE_CONV
    UNIDIRECTIONAL_SEQUENCE_LSTM UNPACK VAR_HANDLE WHILE ZEROS_LIKE
    """.split()  # noqa: SIM905
)
_SIGNAL = """
    Delay Energy FftAutoScale FilterBank FilterBankLog FilterBankSpectralSubtraction
    FilterBankSquareRoot Framer Irfft OverlapAdd PCAN Rfft Stacker Window
"""
# The custom ops that come with TFLite Micro, each with what to do without it.
MICRO_CUSTOM = {
    **{f"Signal{it}": "compute the audio features before the model" for it in _SIGNAL.split()},
    "BasicClassifier": "use ARG_MAX",
    "CIRCULAR_BUFFER": "it can end a run early. Keep the window in a variable",
    "TFLite_Detection_PostProcess": "return its inputs, and decode the boxes after the model",
    "TFLM_DECODE": "give the model as it was before its weights were compressed",
    "ethos-u": "it holds commands for an NPU. Give the model as it was before Vela",
}
_WITHIN = f"within {Total.OPS.value[0]:,} ops in all"
_CONDITIONS = {
    "WHILE": f"only if it can be unrolled: its turns must follow from constants, {_WITHIN}",
    "IF": f"only if its condition is constant or its branches change no state, {_WITHIN}",
    "STABLEHLO_COMPOSITE": f"only as its decomposition, {_WITHIN}",
}


def known_ops() -> list[str]:
    """Returns the ops that TFLite Micro has, or that snugfit can emit."""
    ours = {it for it in (*LOWERINGS, *FOLDINGS, *CALLS) if hasattr(tflite.BuiltinOperator, it)}
    return sorted({*MICRO_BUILT_IN, *MICRO_CUSTOM, *ours}, key=str.upper)


def has_kernel(op: str) -> bool:
    return op in LOWERINGS or op in RESOLVED


def condition_for(op: str) -> str:
    """Returns when an op that has no kernel is emitted all the same, or nothing if it never is."""
    return _CONDITIONS.get(op, "only if its inputs are constant" * (op in FOLDINGS))


def reason_for(op: str) -> str:
    """Returns why a layer of an op with no kernel is refused."""
    if condition := condition_for(op):
        return f"it is emitted {condition}"
    return f"{NO_KERNEL}: {MICRO_CUSTOM[op]}" if op in MICRO_CUSTOM else NO_KERNEL
