"""Control-group quotas, and a user who cannot write a Numba cache."""

import math
import os
import runpy

import numba
import numpy as np
import pytest

from nnunet_ext import cgroups
from nnunet_ext.networks import loops
from nnunet_ext.parallel import usable_cores
from nnunet_ext.training import memory

from helpers import CPU

V2_FILES = {
    "membership": "0::/job/step",
    "job/cpu.max": "50000 100000",
    "job/memory.max": "9000",
    "job/memory.current": "5000",
    "job/memory.stat": "anon 4700\nactive_file 100\ninactive_file 200",
    "job/step/cpu.max": "max 100000",
    "job/step/memory.max": "max",
    "job/step/memory.current": "4000",
}
# A container sees the host's path in its membership, and its own group at the mount point.
V1_FILES = {
    "membership": "5:pids:/other\n4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc\n0::/",
    "cpu,cpuacct/cpu.cfs_quota_us": "50000",
    "cpu,cpuacct/cpu.cfs_period_us": "100000",
    "cpu,cpuacct/docker/cpu.cfs_quota_us": "-1",
    "cpu,cpuacct/docker/cpu.cfs_period_us": "100000",
    "memory/memory.limit_in_bytes": "9000",
    "memory/memory.usage_in_bytes": "5000",
    "memory/memory.stat": "active_file 0\ninactive_file 0\ntotal_active_file 100\ntotal_inactive_file 200",
}


@pytest.fixture
def mount_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(cgroups, "MOUNT_DIRECTORY", tmp_path)
    monkeypatch.setattr(cgroups, "MEMBERSHIP_FILE", tmp_path / "membership")
    monkeypatch.setattr(os, "process_cpu_count", lambda: 64, raising=False)
    return tmp_path


@pytest.mark.parametrize("files", [V1_FILES, V2_FILES])
def test_quotas_limit_cores_and_memory(mount_directory, files):
    for name, content in files.items():
        (mount_directory / name).parent.mkdir(parents=True, exist_ok=True)
        (mount_directory / name).write_text(content + "\n")
    assert usable_cores() == 1
    assert memory.free_bytes(CPU) == memory.FRAMEWORK_BYTES + 4300


def test_system_without_cgroups_has_no_quota(mount_directory):
    assert cgroups.get_cpu_quota() == cgroups.get_available_memory() == math.inf


@pytest.mark.filterwarnings("ignore::numba.NumbaPerformanceWarning")
def test_loops_compile_without_writable_cache_directory(monkeypatch):
    monkeypatch.setattr(numba.core.caching._CacheLocator, "ensure_cache_path", raise_permission_error)
    module = runpy.run_path(loops.__file__)
    assert module["_aligned"](8).shape == (8,)
    assert module["compiled"](get_first)(np.array([3])) == 3


def test_loops_are_cached_in_writable_directory():
    assert loops._aligned.stats.cache_path


def raise_permission_error(_):
    raise PermissionError


def get_first(values):
    return values[0]
