"""From a PyTorch module to C for a microcontroller, through `litert-torch`."""

from snugfit.integrations.litert.emitting import Converted, emit
from snugfit.integrations.litert.errors import Error

__all__ = ["Converted", "Error", "emit"]
