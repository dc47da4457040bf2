"""What the operating system says about memory and folders."""

import ctypes
import mmap
import os
import platform
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import torch

LINUX = sys.platform == "linux"  # tests switch it off, to take the portable paths
_PAGE_OUT = 21  # MADV_PAGEOUT, which never loses data

# The files with a group's limits and its use, and the prefix of the fields in memory.stat.
_CGROUP_V2 = (("memory.max", "memory.high"), "memory.current", "")
_CGROUP_V1 = (("memory.limit_in_bytes",), "memory.usage_in_bytes", "total_")
_PAGE_CACHE = "active_file", "inactive_file"  # unlike "file", these leave out tmpfs


def resident_bytes() -> int:
    if LINUX:
        return int(Path("/proc/self/statm").read_bytes().split()[1]) * mmap.PAGESIZE
    import psutil

    return int(psutil.Process().memory_info().rss)


def let_go(storage: torch.UntypedStorage) -> None:
    """Evicts a mapped file's pages, which count as this process's own once they have been read."""
    if LINUX and storage.device.type == "cpu" and not storage.resizable():
        start = storage.data_ptr() - storage.data_ptr() % mmap.PAGESIZE
        length = storage.data_ptr() + storage.nbytes() - start
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), _PAGE_OUT)


def trim_heap() -> None:
    """Gives freed memory back to the system, since glibc keeps blocks of up to 32 MiB."""
    if LINUX and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def total_bytes() -> int:
    if LINUX:
        return os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
    import psutil

    return int(psutil.virtual_memory().total)


def processor() -> str:
    return _about_processor("model name") or platform.processor() or platform.machine()


def processor_features() -> tuple[str, ...]:
    """Returns the CPU's model and flags, since virtual machines give many CPUs one name."""
    return tuple(map(_about_processor, ("cpu family", "model", "flags", "Features", "CPU part")))


def _about_processor(field: str) -> str:
    first = Path("/proc/cpuinfo").read_text().partition("\n\n")[0] if LINUX else ""
    rows = (line.partition(":") for line in first.splitlines())
    return next((value.strip() for name, _, value in rows if name.strip() == field), "")


def cache_folder() -> Path:
    return Path(torch.hub.get_dir()).parent / "snugfit"


def available_bytes(root: Path = Path("/")) -> int:
    """Returns what this process could still take, within its container's or job's limit."""
    if not LINUX:
        import psutil

        return int(psutil.virtual_memory().available)
    machine = _field(root / "proc/meminfo", "MemAvailable:") * 1024
    return max(0, min([machine, *_room_in_cgroups(root)]))


def _room_in_cgroups(root: Path) -> Iterator[int]:
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        limits, usage, prefix = _CGROUP_V1 if controllers else _CGROUP_V2
        group = Path(path.lstrip("/"))
        # A limit may be on any ancestor, and a container sees its own group at the top.
        for level in group, *group.parents:
            folder = root / "sys/fs/cgroup" / controllers / level
            for limit in (folder / name for name in limits):
                if limit.exists() and (text := limit.read_text().strip()) != "max":
                    cache = sum(_field(folder / "memory.stat", prefix + n) for n in _PAGE_CACHE)
                    yield int(text) - int((folder / usage).read_text()) + cache


def _field(file: Path, name: str) -> int:
    rows = map(str.split, file.read_text().splitlines() if file.exists() else ())
    return next((int(row[1]) for row in rows if row[0] == name), 0)


def is_in_memory(folder: Path) -> bool:
    """Returns whether a folder's files would be kept in RAM."""
    if not LINUX:
        return False
    path, kinds = folder.resolve(), {}
    for line in Path("/proc/self/mounts").read_text(errors="surrogateescape").splitlines():
        _, point, kind, *_ = line.split(" ")
        kinds[Path(re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), point))] = kind
    kind = next((kinds[above] for above in (path, *path.parents) if above in kinds), "")
    return kind in ("tmpfs", "ramfs", "devtmpfs")
