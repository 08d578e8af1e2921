import os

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
            "proc/self/cgroup": "2:cpu,cpuacct:/job\n1:memory:/job",
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "250000",
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": str(2 * GIB),
            "sys/fs/cgroup/memory/memory.stat": f"total_rss {GIB}",
        },
    ],
    ids=["cgroup 2", "cgroup 1"],
)
def test_container_limits(tmp_path, files):
    root = system(tmp_path, files)
    assert (machine.usable_cores(root), machine.total_memory(root), machine.available_memory(root)) == (
        3,
        2 * GIB,
        GIB,
    )
