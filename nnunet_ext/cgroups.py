"""The CPU and memory limits of this process's control groups, as Docker, systemd and Slurm set them."""

import math
from collections.abc import Iterator
from pathlib import Path

MEMBERSHIP_FILE = Path("/proc/self/cgroup")
MOUNT_DIRECTORY = Path("/sys/fs/cgroup")


def get_cpu_quota() -> float:
    """In cores; infinite without a quota."""
    quota = math.inf
    for directory in _list_groups("cpu"):
        match _read_words(directory, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [limit, period] if limit.isdecimal():  # no limit is "max" in cgroup v2, and -1 in v1
                quota = min(quota, int(limit) / int(period))
    return quota


def get_available_memory() -> float:
    """The bytes left under the tightest limit. The page cache counts as available: the kernel evicts it."""
    available = math.inf
    for directory in _list_groups("memory"):
        names = "memory.max", "memory.current", "memory.limit_in_bytes", "memory.usage_in_bytes"
        match _read_words(directory, *names):
            case [limit, usage] if limit.isdecimal():
                words = _read_words(directory, "memory.stat")
                counters = dict(zip(words[::2], map(int, words[1::2]), strict=True))
                # In cgroup v1, only the `total_` counters include the child groups.
                cache = sum(
                    counters.get(f"total_{key}", counters.get(key, 0))
                    for key in ("active_file", "inactive_file")
                )
                available = min(available, max(0, int(limit) - int(usage) + cache))
    return available


def _list_groups(controller: str) -> Iterator[Path]:
    """The directories of this process's groups and of their ancestors, whose limits apply too."""
    for line in MEMBERSHIP_FILE.read_text().splitlines() if MEMBERSHIP_FILE.exists() else ():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):  # cgroup v2 lists no controllers
            path = Path(group.lstrip("/"))
            yield from (MOUNT_DIRECTORY / controllers / ancestor for ancestor in (path, *path.parents))


def _read_words(directory: Path, *names: str) -> list[str]:
    paths = filter(Path.is_file, (directory / name for name in names))
    return [word for path in paths for word in path.read_text().split()]
