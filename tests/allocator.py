"""The peak of a step, as torch's own profiler sees it."""

import gc
from itertools import accumulate

import torch


def allocator_peak(step, *standing):
    """`standing` are the modules and tensors that are there from the start."""
    tensors = (
        t for it in standing for t in ([it] if torch.is_tensor(it) else it.state_dict().values())
    )
    before = sum(
        {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}.values()
    )
    gc.collect()  # or what an earlier profile saw allocated could be subtracted from this one
    with torch.profiler.profile(profile_memory=True) as profiler:
        torch.autograd._enable_record_function(False)  # events for ops would only take time
        try:
            step()
        finally:
            torch.autograd._enable_record_function(True)
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return before + max(accumulate(e.nbytes() for e in events if e.name() == "[memory]"))
