import os
import platform
from pathlib import Path

import pytest

from isobatch import machine

GIB = 1 << 30


def system(root, files):
    for name, text in (files | {"proc/meminfo": "MemAvailable: 8388608 kB"}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


@pytest.fixture(autouse=True)
def eight_cpus(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))


def test_no_limits(tmp_path):
    root = system(tmp_path, {"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "max 100000"})
    assert machine.usable_cores(root) == 8
    assert machine.available_memory(root) == min(8 * GIB, machine.total_memory(root))


def test_hyperthreads_count_once(tmp_path):
    files = {
        f"sys/devices/system/cpu/cpu{i}/topology/thread_siblings_list": f"{i % 4},{i % 4 + 4}"
        for i in range(8)
    }
    assert machine.usable_cores(system(tmp_path, files)) == 4


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/pod/job",
            "sys/fs/cgroup/pod/cpu.max": "250000 100000",
            "sys/fs/cgroup/pod/job/memory.max": str(2 * GIB),
            "sys/fs/cgroup/pod/job/memory.stat": f"anon {GIB}\nfile {GIB}",
        },
        {
            "proc/self/cgroup": "0::/pod/job",
            "sys/fs/cgroup/pod/cpu.max": "250000 100000",
            "sys/fs/cgroup/pod/job/memory.max": "max",
            "sys/fs/cgroup/pod/job/memory.high": str(2 * GIB),
            "sys/fs/cgroup/pod/job/memory.stat": f"anon {GIB // 4}\nfile {GIB}\nshmem {3 * GIB // 4}",
        },
        {
            "proc/self/cgroup": "2:cpu,cpuacct:/job\n1:memory:/job",
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "250000",
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": str(2 * GIB),
            "sys/fs/cgroup/memory/memory.stat": f"total_rss {GIB // 2}\ntotal_shmem {GIB // 2}",
        },
    ],
    ids=["cgroup 2", "memory.high and tmpfs", "cgroup 1"],
)
def test_container_limits(tmp_path, files):
    root = system(tmp_path, files)
    assert (machine.usable_cores(root), machine.total_memory(root), machine.available_memory(root)) == (
        3,
        2 * GIB,
        GIB,
    )


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other allocators need no help")
def test_memory_freed_below_a_live_block_is_returned():
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    machine.return_freed_memory()
    before, pieces = resident(), [b"x" * (64 << 10) + bytes([i % 256]) for i in range(1024)]
    del pieces[:-1]
    kept = resident() - before
    machine.return_freed_memory()
    assert resident() - before < 8 << 20 < kept
