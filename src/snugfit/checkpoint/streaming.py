"""Gets weights from files into a model, and out again, without holding them in memory."""

from collections.abc import Hashable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from snugfit import api
from snugfit._torch.dispatch import no_torch_function
from snugfit._torch.modes import is_recording
from snugfit._torch.tensors import storage_key, storage_of
from snugfit.capture import adoption, paged
from snugfit.capture.paged_parts import any_paged
from snugfit.capture.tensors import Layout, is_ordinary
from snugfit.fitting.fitted import fitting_of
from snugfit.fitting.session import Session
from snugfit.graph import Site
from snugfit.paging.offload_policy import SMALLEST_PAGE
from snugfit.paging.pages import Pages
from snugfit.runtime.files import Files, span_of
from snugfit.runtime.transfers import as_bytes
from snugfit.runtime.weight_file import WeightFile
from snugfit.units import MiB

_CHUNK = 8 * MiB


class Stored(NamedTuple):
    """A tensor in a file, row by row."""

    path: Path
    offset: int
    shape: tuple[int, ...]
    dtype: torch.dtype


def session_of(model: nn.Module) -> Session:
    """Returns the session of a model, which is fitted to "auto" if it is not fitted yet."""
    fitting = fitting_of(model) or fitting_of(api.fit(model))
    assert fitting
    return fitting.session()


def page_weights(model: nn.Module) -> None:
    """Pages the large weights that a model has been given in memory."""
    with (session := session_of(model)).idle():
        session.driver.tape.set_paging(True)
        session.pager.review(trains=False)


def fill(
    model: nn.Module, sources: Mapping[Tensor, Stored], new: Mapping[Tensor, str] | None = None
) -> None:
    """Fills a model's tensors from files. The tensors stay the same objects, and keep their types.
    Large parameters become pages, which are read from their files whenever they are needed. So do
    the `new` tensors, which are going to be, or to be in, the parameters of these names."""
    files = {path: WeightFile(path) for path in {stored.path for stored in sources.values()}}
    session, reader = session_of(model), Files()
    names: dict[Tensor, str] = {weight: name for name, weight in model.named_parameters()}
    names |= new or {}
    try:
        with session.idle(), torch.no_grad():
            for tensor, (path, offset, shape, dtype) in sources.items():
                copy = span_of(files[path], offset, tensor.numel(), dtype, tensor.dtype)
                is_large = tensor.nbytes > SMALLEST_PAGE and tensor in names
                if is_large and paged.can_be_filled(tensor) and _fills_its_storage(tensor):
                    site = Site(names[tensor].rpartition(".")[0])
                    session.pager.registration.page_from([tensor], tensor.nbytes, copy, site)
                    continue
                data = torch.empty(shape, dtype=tensor.dtype, device="cpu")
                reader.load([(data.untyped_storage(), copy)]).wait()
                if tensor.is_meta or paged.owner_of(tensor):
                    paged.disown(tensor)
                    adoption.point_at(tensor, torch.empty_like(tensor, device=session.device))
                tensor.copy_(data.view(tensor.shape))
                if is_large and session.pager.is_on:
                    session.pager.registration.take(tensor)
    finally:
        reader.close()


def _fills_its_storage(tensor: Tensor) -> bool:
    layout = Layout.of(tensor)
    size = storage_of(tensor).nbytes()
    return layout.is_contiguous and not layout.offset and size == layout.nbytes


def chunks(tensor: Tensor) -> Iterator[Tensor]:
    """Yields a tensor's bytes on the CPU, row by row."""
    # In a hook of its own model or optimizer, recorded kernels may still have to write a page.
    is_recorded = is_recording() and not isinstance(tensor, paged.Paged)
    owner, tensor = None if is_recorded else paged.owner_of(tensor), tensor.detach()
    if isinstance(owner, Pages) and tensor.is_contiguous():
        first = int(tensor.storage_offset()) * tensor.itemsize
        for start in range(0, tensor.nbytes, _CHUNK):
            nbytes = min(_CHUNK, tensor.nbytes - start)
            yield as_bytes(owner.read_part(tensor, first + start, nbytes)).cpu()
        return
    flat = (paged.real_copy(tensor) if owner else tensor).resolve_conj().contiguous().view(-1)
    for part in flat.as_strided(flat.shape, [1]).view(torch.uint8).split(_CHUNK):
        yield part.to("cpu", copy=is_recorded)


def is_paged(tensor: Tensor) -> bool:
    return any_paged([tensor])


def has_pages(model: nn.Module) -> bool:
    return any_paged(model.parameters())


def page_of(tensor: Tensor) -> Hashable:
    """Returns a key that is the same for tensors that share memory, paged or not."""
    with no_torch_function():
        return storage_key(tensor) if is_ordinary(tensor) or tensor.is_meta else id(tensor)
