"""`snugfit ops --tflite`, which imports no torch."""

from snugfit.embedded import coverage
from snugfit.reports.firmware_ops import KnownOp, KnownOpTable

__all__ = ["known_ops"]


def known_ops() -> KnownOpTable:
    """Returns the ops that TFLite Micro has or that snugfit emits, with the reason for each that
    has no kernel."""
    return KnownOpTable(tuple(map(_row, coverage.known_ops())))


def _row(op: str) -> KnownOp:
    kind = "built in" * (op in coverage.MICRO_BUILT_IN) + "custom" * (op in coverage.MICRO_CUSTOM)
    if coverage.has_kernel(op):
        return KnownOp(op, kind or "no", "yes", "")
    if condition := coverage.condition_for(op):
        return KnownOp(op, kind or "no", "partly", condition)
    return KnownOp(op, kind or "no", "no", coverage.MICRO_CUSTOM.get(op, coverage.NO_KERNEL))
