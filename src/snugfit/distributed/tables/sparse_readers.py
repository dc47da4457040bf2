"""Recognises the code that gets the same result from a sparse gradient as from a dense one.

A table's dense gradient is mostly zeros, so it is made only when other code asks for it.
"""

import torch

from snugfit.capture.interception import callers, module_of

_INDIFFERENT = {
    "torch.optim.optimizer": ("Optimizer.zero_grad",),
    "torch.nn.modules.module": ("Module.zero_grad",),
    "torch.nn.utils.clip_grad": ("clip_grad_norm_", "_clip_grads_with_norm_"),
    "torch.amp.grad_scaler": ("GradScaler._unscale_grads_",),
}
_LEAVE_OTHER_ROWS = {"torch.optim.sgd", "torch.optim.adagrad"}
_UNLESS = "momentum", "weight_decay", "fused", "differentiable"


def reader_takes_sparse() -> bool:
    """Returns whether the code that is reading `.grad` can take a sparse gradient."""
    frame = next(callers())
    if (module := module_of(frame)) not in _LEAVE_OTHER_ROWS:
        return frame.f_code.co_qualname.startswith(_INDIFFERENT.get(module, ()))
    group = frame.f_locals.get("group")
    if not isinstance(group, dict) or any(map(group.get, _UNLESS)):
        return False
    checks = torch.sparse.check_sparse_tensor_invariants
    if not checks.is_enabled():
        checks.disable()  # or Adagrad would warn of sparse tensors that the user never asked for
    return True
