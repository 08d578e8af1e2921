"""Which device is taken, and the run that checks a GPU."""

import json
import logging

import pytest
import torch

import isobatch
from isobatch.cli import main
from isobatch.errors import SetupError
from isobatch.kernels.gpu.device import Device
from isobatch.kernels.gpu.kernels import GpuKernels
from isobatch.kernels.numerics import numerics_of
from isobatch.loading import devices, gpu_check
from isobatch.loading.numerics import as_begun
from isobatch.loading.options import EngineOptions


class Leaky(GpuKernels):
    def rms_norm(self, x, weight, eps):
        return super().rms_norm(x, weight, eps * len(x))


class Wrong(GpuKernels):
    def rotate(self, *_):
        pass


@pytest.fixture
def card(monkeypatch):
    """A GPU seems to be there, whose check finds what the list holds."""
    faults = [None]
    monkeypatch.setattr(devices, "has_driver", lambda: True)
    monkeypatch.setattr(devices, "is_interpreted", lambda: False)
    monkeypatch.setattr(devices, "_missing_card", lambda: None)
    monkeypatch.setattr(gpu_check, "fault_of", lambda _: faults[0])
    devices.obstacle.cache_clear()
    yield faults
    devices.obstacle.cache_clear()


def device_of(folder, **options):
    return isobatch.LLM(folder, **options)._service.identity["device"].split()[0]


@pytest.mark.parametrize(
    ("kind", "fault"), [(GpuKernels, None), (Leaky, "followed the batch"), (Wrong, "too far")]
)
def test_the_start_up_check(kind, fault):
    found = gpu_check.fault_of(kind(numerics_of("bf16", device="cuda")))
    assert fault in found if fault else found is None


def test_auto_is_the_cpu_beside_a_gpu_that_passes_its_check(card, tiny, caplog, monkeypatch):
    caplog.set_level(logging.INFO, "isobatch")
    assert device_of(tiny) == "cpu" and "only --device cuda takes it" in caplog.text
    assert device_of(tiny, device="cuda") == "cuda"  # The control.
    for begun in ("cpu", "cuda sm_90"):
        assert as_begun(EngineOptions(), {"device": begun}).device == begun.split()[0]
    assert isobatch.Stage(tiny, prompt="{text}")._service.identity["device"] == "cpu"
    monkeypatch.setattr(Device, "free_memory", lambda _: 1000)
    with pytest.raises(SetupError, match="and the GPU has"):
        device_of(tiny, device="cuda")


def test_a_gpu_is_refused_with_the_reason(card, tiny, monkeypatch):
    def broken(_):
        raise torch.OutOfMemoryError("no room\nat all")

    card[0] = "it leaks"
    for change, reason in (
        (lambda: None, "since it leaks."),
        (lambda: monkeypatch.setattr(gpu_check, "fault_of", broken), "check failed: no room."),
        (lambda: monkeypatch.setattr(devices, "has_driver", lambda: False), "has no NVIDIA GPU."),
    ):
        change()
        devices.obstacle.cache_clear()
        with pytest.raises(SetupError, match=reason):
            device_of(tiny, device="cuda")


def test_what_runs_only_on_cpus_says_so(tiny, tmp_path):
    for call in (
        lambda: isobatch.LLM(tiny, device="cuda", expert_ranks=2),
        lambda: isobatch.run(tmp_path / "in.jsonl", tmp_path / "out.jsonl", device="cuda", workers=2),
        lambda: isobatch.plan(tmp_path / "in.jsonl", device="cuda"),
    ):
        with pytest.raises(SetupError, match="CPU"):
            call()


def test_the_benchmark_checks_everything(capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", ["isobatch", "bench", "--gpu", "--scale", "0.001", "--json"])
    with pytest.raises(SystemExit) as ended:
        main()
    report = json.loads(capsys.readouterr().out)
    assert not ended.value.code and len(report["checks"]) > 20 and all(c["passed"] for c in report["checks"])
    assert bool(report["figures"]) == Device().is_real
