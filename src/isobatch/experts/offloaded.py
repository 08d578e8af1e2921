"""Experts that stay on disk: the module-based batching of MoE-Gen (Xu et al., 2025).

Each is read once for a layer and runs on all of its rows, while the next ones are being read.
"""

import time
from collections.abc import Callable, Sequence

import numpy as np

from isobatch.checkpoint.expert_file import ExpertFile
from isobatch.checkpoint.packed_cache import CacheEntry
from isobatch.experts.interface import WorkList, share_of
from isobatch.experts.planner import Costs, OffloadPlan, Shape, plan_offload
from isobatch.experts.stream import Stream
from isobatch.experts.tiles import by_expert, whole_experts
from isobatch.kernels.cpu import CpuKernels
from isobatch.kernels.expert_form import ExpertForm
from isobatch.kernels.interface import Floats, GatedWeights, Kernels
from isobatch.kernels.memory import zeroed
from isobatch.step import Ints

# Enough to time the disk and to outgrow the CPU's caches, and little enough not to delay the start.
PROBE_BYTES = 128 << 20
PROBE_ROWS = 64


class Offload:
    """The placement for all of a model's layers, which share one buffer. Build them, `open`, then `start`."""

    def __init__(self, kernels: CpuKernels, budget: int, rank: int = 0, ranks: int = 1) -> None:
        self.kernels, self.budget, self._rank, self._ranks = kernels, budget, rank, ranks
        self._weights: list[GatedWeights] = []
        self._layers: list[range] = []
        self._outputs = np.empty((0, 0), np.float32)

    def __call__(self, _: Kernels, weights: Sequence[GatedWeights]) -> "OffloadedExperts":
        share, first = share_of(len(weights), self._rank, self._ranks), len(self._weights)
        self._weights += weights
        self._layers.append(range(first + share.start, first + share.stop))
        return OffloadedExperts(self, len(self._layers) - 1, self._layers[-1])

    def open(self, entry: CacheEntry, digest: Callable[[], str], threads: int) -> str:
        """Finds the experts on disk, or packs them. Gives the checkpoint's digest, kept with them."""
        alike: dict[object, ExpertForm] = {}
        forms = [
            alike.setdefault(form.matrices, form) for form in map(self.kernels.expert_form, self._weights)
        ]
        self._form = form = max(alike.values(), key=lambda form: form.bytes)
        self._room = room = self.budget // form.bytes
        file = ExpertFile(entry, forms, self._weights, digest, min(threads, room))
        blocks = list(zeroed(room * form.bytes).reshape(room, -1))
        self.stream, distinct = Stream(file, blocks, self._layers), list(alike.values())
        self.sets = [form.set_over(blocks) for form in distinct]
        self.set_of = np.array([distinct.index(form) for form in forms])
        return file.weights_digest

    def start(
        self, top_k: int, layer_weights: float, most_tokens: int, line: tuple[float, float] | None = None
    ) -> OffloadPlan:
        """Measures, plans and reads the resident experts. A token meets `layer_weights` in a layer.

        `line` is a large step's fixed time and its time for each token, if they have been fitted.
        """
        layers, form = self._layers, self._form
        token_work = layer_weights / form.weights  # Counted in experts.
        read, blocks = self._time_reading()
        if line and min(line) > 0:
            expert, row = line[0] / len(self._weights), line[1] / len(layers) / token_work
        else:
            expert, row = self._time_experts(blocks)
        self.costs = Costs(read, expert, row, row * (token_work - top_k))
        shape = Shape(len(layers), len(layers[0]), self._ranks * top_k * len(layers) / len(self._weights))
        self.plan = plan = plan_offload(shape, self.costs, self._room, most_tokens)
        # Spread over the layers, so that the disk is as busy in each.
        kept = (layer[: len(share_of(plan.resident, i, len(layers)))] for i, layer in enumerate(layers))
        self.stream.load([expert for layer in kept for expert in layer], keep=True)
        self.read_seconds = self.costs.read * (shape.layers * shape.experts - plan.resident)
        # Those whose arithmetic a step's reads hide.
        self.hidden_tokens = int(self.read_seconds / (row * token_work * len(layers)))
        return plan

    def outputs(self, rows: int, width: int) -> Floats:
        """One array serves every layer. It is too large to be recycled, and fresh memory is slow to touch."""
        if rows > len(self._outputs):
            self._outputs = self.kernels.slots(2 * rows, width)
        return self._outputs[:rows].reshape(rows, width)

    def _time_reading(self) -> tuple[float, list[int]]:
        """The time for one expert, and the blocks that were filled."""
        form, room = self._form, self._room
        everyone = [expert for layer in self._layers for expert in layer]
        probes = everyone[: min(room, max(PROBE_BYTES // form.bytes, 2))]
        self.stream.load(probes, keep=False)  # The first read pays for fresh memory and for checksums.
        start = time.perf_counter()
        blocks = self.stream.load(probes, keep=False)
        return (time.perf_counter() - start) / len(probes), blocks

    def _time_experts(self, blocks: list[int]) -> tuple[float, float]:
        """For one expert, and for each of its rows."""
        form, experts = self._form, self.sets[self.set_of[self._layers[0][0]]]
        inputs = self.kernels.expert_inputs(np.ones((PROBE_ROWS, form.width), np.float32))

        def seconds(rows: int) -> float:
            tiles = np.array([(block, i * rows, rows, -1) for i, block in enumerate(blocks)], np.int32)
            entries = np.arange(rows * len(blocks), dtype=np.int32)
            out, start = self.outputs(len(entries), form.width), time.perf_counter()
            self.kernels.expert_tiles(inputs, entries % rows, entries, tiles, experts, out, None)
            return (time.perf_counter() - start) / len(blocks)

        many, one = (min(seconds(rows) for _ in range(2)) for rows in (PROBE_ROWS, 1))
        return one, max(many - one, many / 2) / PROBE_ROWS


class OffloadedExperts:
    def __init__(self, offload: Offload, layer: int, experts: range) -> None:
        self._offload, self._layer, self._experts = offload, layer, experts
        self._open: tuple[Floats, Ints, Ints, int] | None = None

    def submit(self, rows: Floats, choices: Ints) -> None:
        pairs, counts = by_expert(choices, len(self._experts))
        tiles = whole_experts(counts)
        self._offload.stream.expect(self._layer, self._needed(tiles))
        self._open = rows, pairs, tiles, choices.shape[1]

    def result(self) -> Floats:
        assert self._open
        (rows, pairs, tiles, top_k), self._open = self._open, None
        out = self._offload.outputs(len(pairs), rows.shape[1])
        self._serve(WorkList(self._offload.kernels.expert_inputs(rows), pairs // top_k, pairs, tiles, out))
        return out.reshape(len(rows), top_k, rows.shape[1])

    def run(self, work: WorkList) -> None:
        self._offload.stream.expect(self._layer, self._needed(work.tiles))
        self._serve(work)

    def _needed(self, tiles: Ints) -> list[int]:
        return [self._experts[expert] for expert in np.unique(tiles[:, 0]).tolist()]

    def _serve(self, work: WorkList) -> None:
        offload, (inputs, rows, places, tiles, out, courier) = self._offload, work
        for group in offload.stream.serve(self._layer, self._needed(tiles)):
            blocks = np.full(len(self._experts), -1, np.int32)
            blocks[[expert - self._experts.start for expert in group]] = list(group.values())
            at_hand, sets = blocks[tiles[:, 0]] >= 0, offload.set_of[self._experts.start + tiles[:, 0]]
            for number in set(sets[at_hand].tolist()):
                chosen = tiles[at_hand & (sets == number)]
                chosen[:, 0] = blocks[chosen[:, 0]]
                offload.kernels.expert_tiles(inputs, rows, places, chosen, offload.sets[number], out, courier)
