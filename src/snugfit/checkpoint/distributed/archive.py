"""Writes and reads `torch.distributed.checkpoint`'s files, a piece of a tensor at a time.

torch's own `save` pickles what its ranks exchange, and its `load` unpickles the index of the files.
Neither is called here.
"""

import io
import os
import pickle
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.default_planner import create_default_global_save_plan
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.distributed.checkpoint.storage import WriteResult

from snugfit.distributed.parallel.pieces import pieces_of, spans
from snugfit.errors import InputError

INDEX = ".metadata"
Spec = tuple[torch.Size, torch.dtype] | None  # of a tensor; None for bytes
_SIGNS_OF_DAMAGE = (
    *(OSError, EOFError, pickle.PickleError, RuntimeError),
    *(LookupError, AttributeError, TypeError, ValueError),
)


class Written(NamedTuple):
    """What one rank has put in its file."""

    specs: dict[str, Spec]
    places: list[WriteResult]


def packed(what: str, item: Any) -> bytes:
    """Serializes an item, and refuses one that `unpacked` could not load."""
    try:
        torch.save(item, buffer := io.BytesIO())
        unpacked(buffer.getvalue())
    except (pickle.PickleError, TypeError, AttributeError) as error:
        raise TypeError(
            f"{what} cannot be saved: it may hold only tensors, numbers, text, None, and lists, "
            "tuples and dicts of these"
        ) from error
    return buffer.getvalue()


def unpacked(data: bytes) -> Any:
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)


def write_entries(folder: Path, entries: Mapping[str, Tensor | bytes], rank: int) -> Written:
    """Writes one rank's file."""
    writer, planner = dcp.FileSystemWriter(folder, per_thread_copy_ahead=0), _Saving(entries)
    plans = [dcp.SavePlan([])] * rank + [_plan(planner.specs)]  # a plan's place names it
    places = writer.write_data(writer.prepare_global_plan(plans)[rank], planner).wait()
    return Written(planner.specs, places)


def write_index(folder: Path, of_ranks: Sequence[Written]) -> None:
    """Writes the index of all ranks' files."""
    _, metadata = create_default_global_save_plan([_plan(it.specs) for it in of_ranks])
    dcp.FileSystemWriter(folder).finish(metadata, [it.places for it in of_ranks])


class _Saving(dcp.DefaultSavePlanner):
    """Gives the writer its data a piece at a time."""

    def __init__(self, entries: Mapping[str, Tensor | bytes]) -> None:
        super().__init__()
        self._entries = entries
        self.specs: dict[str, Spec] = {
            name: None if isinstance(it, bytes) else (it.shape, it.dtype)
            for name, it in entries.items()
        }
        self._last: Tensor | None = None

    def resolve_data(self, write_item: dcp.WriteItem) -> Tensor | io.BytesIO:
        entry = self._entries[write_item.index.fqn]
        if isinstance(entry, bytes):
            return io.BytesIO(entry)
        if self._last is not None:  # the writer keeps all that it has written until the end
            self._last.untyped_storage().resize_(0)
        assert write_item.tensor_data
        if entry.dim() and entry.numel():
            chunk = write_item.tensor_data.chunk
            (entry,) = pieces_of(entry, [(chunk.offsets[0], chunk.offsets[0] + chunk.sizes[0])])
        self._last = entry.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        return self._last


def _plan(specs: Mapping[str, Spec]) -> dcp.SavePlan:
    return dcp.SavePlan([item for name, spec in specs.items() for item in _items(name, spec)])


def _items(name: str, spec: Spec) -> Iterator[dcp.WriteItem]:
    if spec is None:
        yield dcp.WriteItem(MetadataIndex(name), WriteItemType.BYTE_IO)
        return
    (shape, dtype), corner = spec, [0] * len(spec[0])
    boxes = [(corner, list(shape))]
    if len(shape) and shape.numel():
        boxes = [([a, *corner[1:]], [b - a, *shape[1:]]) for a, b in spans(shape, dtype)]
    for offsets, sizes in boxes:
        chunk = dcp.ChunkStorageMetadata(torch.Size(offsets), torch.Size(sizes))
        data = TensorWriteData(chunk, TensorProperties(dtype), shape)
        yield dcp.WriteItem(MetadataIndex(name, offsets), WriteItemType.SHARD, tensor_data=data)


class Archive:
    """Reads a checkpoint with no other rank. Its open files outlive a later save."""

    def __init__(self, folder: Path, stack: ExitStack) -> None:
        self._folder = folder
        with self._reading():
            index = _IndexReader(io.BytesIO((folder / INDEX).read_bytes())).load().state
            self._entries = index["state_dict_metadata"]
            self._places = {
                (key.state["fqn"], _size(key.state.get("offset"))): place.state
                for key, place in index["storage_data"].items()
            }
            names = {place["relative_path"] for place in self._places.values()}
            if outside := [name for name in names if Path(name).name != name]:
                raise ValueError(f"its index names {outside[0]}, which is in another folder")
            self._files = {name: stack.enter_context((folder / name).open("rb")) for name in names}
            lengths = {name: os.fstat(it.fileno()).st_size for name, it in self._files.items()}
            for place in self._places.values():
                if lengths[place["relative_path"]] < place["offset"] + place["length"]:
                    raise EOFError(f"{place['relative_path']} is cut short")

    def item(self, name: str) -> Any:
        with self._reading():
            return self._read(name, None)

    def pieces(self, name: str) -> Iterator[Tensor]:
        with self._reading():
            for chunk in self._entries[name].state["chunks"]:
                piece = self._read(name, _size(chunk.state["offsets"]))
                if piece.shape != _size(chunk.state["sizes"]):
                    raise ValueError(f"a piece of {name} has the wrong shape")
                yield piece

    def _read(self, name: str, corner: tuple[int, ...] | None) -> Any:
        place = self._places[name, corner]
        (file := self._files[place["relative_path"]]).seek(place["offset"])
        return unpacked(file.read(place["length"]))

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except _SIGNS_OF_DAMAGE as error:
            raise InputError(
                f"the checkpoint in {self._folder.parent} is damaged: {error}"
            ) from error


class _Record:
    """Stands for every class and function that an index names. It only keeps what it is given."""

    def __init__(self, *args: Any) -> None:
        self.args = args

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _IndexReader(pickle.Unpickler):
    """Imports and calls nothing that the pickle names."""

    def find_class(self, module: str, name: str) -> type:
        return _Record


def _size(record: _Record | None) -> tuple[int, ...] | None:
    return None if record is None else tuple(record.args[0])
