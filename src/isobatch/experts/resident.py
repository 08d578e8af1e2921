"""Experts held in the device's own memory."""

from collections.abc import Sequence

from isobatch.experts.interface import WorkList
from isobatch.kernels.cpu import CpuKernels
from isobatch.kernels.interface import Array, GatedWeights, Kernels


class ResidentExperts:
    def __init__(self, kernels: Kernels, weights: Sequence[GatedWeights]) -> None:
        self._kernels = kernels
        self._experts = kernels.expert_set(weights)
        self._outputs: Array = None

    def submit(self, rows: Array, choices: Array) -> None:
        self._outputs = self._kernels.experts(rows, choices, self._experts)

    def result(self) -> Array:
        outputs, self._outputs = self._outputs, None
        return outputs


class ResidentShare:
    def __init__(self, kernels: CpuKernels, weights: Sequence[GatedWeights]) -> None:
        self._kernels = kernels
        self._experts = kernels.expert_set(weights)

    def run(self, work: WorkList) -> None:
        inputs, rows, places, tiles, out, courier = work
        self._kernels.expert_tiles(inputs, rows, places, tiles, self._experts, out, courier)
