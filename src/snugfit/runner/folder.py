"""The checkpoints in a run's folder. Rank 0 writes them, and all ranks read them."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from snugfit.checkpoint.distributed import api as sharded
from snugfit.distributed.group.world import World
from snugfit.distributed.parallel.shards import has_shards
from snugfit.errors import InputError
from snugfit.files import copy_permissions, locked
from snugfit.runner import checkpoints
from snugfit.runner.checkpoints import Checkpoint
from snugfit.runner.restoring import restore

_IN_SHARDS = "model", "optimizer"


@contextmanager
def open_folder(folder: Path, resume: bool, world: World) -> Iterator[Checkpoint | None]:
    """Locks a run's folder, and yields the checkpoint to resume from, if any."""
    path = folder / "checkpoints/last.safetensors"
    with ExitStack() as stack:
        if world.is_main_rank:
            if not resume and (path.exists() or (folder / "metrics.csv").exists()):
                raise FileExistsError(
                    f"{folder} holds a run already. Pass resume=True, or another folder."
                )
            stack.enter_context(locked(path.parent))
        world.barrier("the folder")
        last = Checkpoint(path) if resume and path.exists() else None
        seen = f"is at step {last['standing']['step']}" if last else "is missing"
        for rank, other in enumerate(views := world.gather("the last checkpoint", seen)):
            if other != views[0]:
                raise InputError(
                    f"{path} {views[0]} for rank 0, and {other} for rank {rank}. To resume, all "
                    "machines have to share the folder, or have a copy of it."
                )
        yield last


def context_state(checkpoint: Checkpoint, world: World) -> dict[str, Any]:
    """Returns the saved state of this rank's `ModelContext`. Each rank has its own budget."""
    states = [checkpoint["rig"], *checkpoint["other_rigs"]]
    return dict(states[world.rank % len(states)])


def save(
    folder: Path, stateful: Mapping[str, Any], plain: Mapping[str, Any], is_best: bool, world: World
) -> None:
    """Writes the last checkpoint, and the best one if it is that. `stateful` has the parts with a
    `state_dict`."""
    root, parts, step = folder / "checkpoints", dict(plain), plain["standing"]["step"]
    if has_shards(stateful["model"]):  # each rank writes its own, and the file names their folder
        parts["shards"] = f"shards-{step}"
        with world.aborting_on_error():
            shards = root / parts["shards"]
            like = _prepare_shards(shards) if world.is_main_rank else []
            sharded.save_like(like, shards, stateful["model"], stateful.get("optimizer"), None)
        stateful = {name: part for name, part in stateful.items() if name not in _IN_SHARDS}
    if world.is_main_rank:
        parts |= {name: part.state_dict() for name, part in stateful.items()}
        # The last one is written last: if the run dies in between, it comes to this step again.
        for name in ("best", "last") if is_best else ("last",):
            checkpoints.save(root / f"{name}.safetensors", parts)
        _clear_shards(root)


def load(checkpoint: Checkpoint, stateful: Mapping[str, Any]) -> None:
    model = stateful["model"]
    if shards := _shards_of(checkpoint):
        sharded.load(shards, stateful["model"], stateful.get("optimizer"))
    for name, part in stateful.items():
        if not (shards and name in _IN_SHARDS):
            restore(part, checkpoint, name, model)


def _shards_of(checkpoint: Checkpoint) -> Path | None:
    return checkpoint.path.parent / checkpoint["shards"] if "shards" in checkpoint else None


def _prepare_shards(shards: Path) -> list[Path]:
    """Makes their folder like the last one. Returns the files of the last checkpoint."""
    shards.mkdir(exist_ok=True)
    if not (last := shards.with_name("last.safetensors")).exists():
        return []
    earlier = _shards_of(Checkpoint(last))
    if not (earlier and earlier.is_dir()):
        return [last]
    if earlier != shards:
        copy_permissions(earlier, shards)
    return [last, *sharded.files_of(earlier)]


def _clear_shards(root: Path) -> None:
    """Removes the folders of shards that no checkpoint names, not even a user's copy of one."""
    if folders := {path for path in root.glob("shards-*") if path.name[7:].isdecimal()}:
        for path in filter(Path.is_file, root.glob("*.safetensors*")):
            with suppress(InputError):  # it is no checkpoint
                if named := _shards_of(Checkpoint(path)):
                    folders.discard(named)
        for path in folders:
            shutil.rmtree(path)
