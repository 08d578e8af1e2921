"""From a model's files and the options to an engine that suits this machine."""

import logging
import sys
from collections.abc import Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import version
from pathlib import Path

from isobatch import machine
from isobatch.checkpoint.expert_file import CannotPack
from isobatch.checkpoint.opening import Checkpoint
from isobatch.checkpoint.packed_cache import CacheEntry, PackedCache
from isobatch.checkpoint.tensors import Tensors
from isobatch.engine.config import EngineConfig
from isobatch.engine.cost import FittedCost, OffloadedCost, StepCost, rough_cost, tokens_in_fetch
from isobatch.engine.engine import Engine
from isobatch.engine.speculative import USUAL_DRAFT, Speculation
from isobatch.experts.interface import Experts, Placement, share_of
from isobatch.experts.offloaded import Offload
from isobatch.experts.parallel import ExpertParallelGroup, run_orders
from isobatch.experts.resident import ResidentExperts, ResidentShare
from isobatch.experts.stream import dense_tokens
from isobatch.kernels.cpu import CpuKernels
from isobatch.kernels.interface import GatedWeights, Kernels
from isobatch.kernels.memory import Arena
from isobatch.loading import sizing
from isobatch.loading.numerics import numerics_for
from isobatch.loading.options import EngineOptions
from isobatch.loading.placement import RankInfo, place
from isobatch.loading.saved import cost_path_for, path_for, read_saved
from isobatch.models.common import ModelConfig
from isobatch.models.model import Model

log = logging.getLogger(__name__)

LOADING_THREADS = 16
UNLIMITED = 1 << 62
# When experts go to disk for want of memory, the KV pool takes what is left, up to this.
SPARE_KV_TOKENS = 1 << 20


@dataclass(frozen=True)
class Loaded:
    """What front ends need to know of how an engine was loaded."""

    threads: int
    weights_digest: str
    weight_bytes: int
    cost_path: Path
    """Where a fitted cost is kept."""
    offload: Offload | None = None
    group: ExpertParallelGroup | None = None
    adapters: Sequence[object] = ()
    """What identifies each of `Checkpoint.names`."""


def load_engine(
    checkpoint: Checkpoint, config: ModelConfig, options: EngineOptions, rank_info: RankInfo | None = None
) -> tuple[Engine, Loaded]:
    rank_info = rank_info or RankInfo.here()
    assert rank_info.ranks == options.ranks
    try:
        return _load(checkpoint, config, options, rank_info)
    except CannotPack as error:
        if options.expert_memory is not None:
            raise
        log.warning("%s Trying to hold them all in memory instead.", error)
    return _load(checkpoint, config, replace(options, expert_memory=UNLIMITED), rank_info)


def _load(
    checkpoint: Checkpoint, config: ModelConfig, options: EngineOptions, rank_info: RankInfo
) -> tuple[Engine, Loaded]:
    tensors = checkpoint.tensors()
    numerics, threads = numerics_for(tensors, options), options.threads or machine.usable_cores()
    if options.device == "cuda":
        from isobatch.loading.gpu_loader import load_on_gpu

        name = checkpoint.files.name
        engine, digest, held, spread = load_on_gpu(
            name, config, tensors, numerics, options, threads, rank_info
        )
        return engine, Loaded(threads, digest, held, path_for("costs", "cuda"), group=spread)
    weight_bytes, budget = place(checkpoint.files.name, config, tensors, numerics, options, rank_info)
    nodes, free = machine.numa_nodes(threads), rank_info.free - weight_bytes
    kernels = CpuKernels(numerics, threads, nodes=nodes)
    offload = Offload(kernels, budget, rank_info.rank, rank_info.ranks) if budget else None
    group = ExpertParallelGroup(kernels, kernels.empty) if rank_info.ranks > 1 else None
    with ThreadPoolExecutor(loaders := min(threads, LOADING_THREADS)) as executor:
        # Only quantising is worth a copy on disk. The other precisions pack as fast as the file is read.
        if numerics.quantised and not (offload or group):
            model, digest = _build_cached(config, tensors, kernels, executor)
        else:
            placement = _placement(kernels, rank_info, offload, group, options.expert_overlap)
            model = _build(config, tensors, kernels, executor, placement)
            if offload:
                entry = CacheEntry(tensors.files, f"{numerics.label}-experts", _recipe(config, kernels))
                digest = offload.open(entry, partial(tensors.digest, executor), loaders)
                entry.note_use()
            else:
                digest = tensors.digest(executor)
        adapters = [adapter and adapter.identity(executor) for adapter in tensors.adapters]
    model = replace(model, adapted=bool(adapters))
    if nodes and not all(map(kernels.place, kernels.packer.arena.mappings)):
        log.info("This system does not let the weights be spread over its %d NUMA nodes.", len(nodes))
    cost_path = cost_path_for(config, model, threads, [each.size for each in tensors.adapters if each])
    peak = kernels.usable_rate()
    cost = (None if group else read_saved(cost_path, FittedCost)) or rough_cost(model, peak)
    if offload:
        sized = _offloaded_config(model, options, cost, free, offload)
    else:
        step_tokens = min(
            options.step_tokens or sizing.best_step_tokens(model), sizing.most_step_tokens(model)
        )
        capacity = sizing.capacity_for(model, options, sizing.usual_room(free) if group else None)
        speculation = Speculation(USUAL_DRAFT, tokens_in_fetch(model, weight_bytes, peak / threads))
        sized = EngineConfig(capacity, step_tokens, cost=cost, speculation=speculation)
    speculation = sized.speculation if options.draft_tokens is None else Speculation(options.draft_tokens)
    sized = replace(sized, max_running=options.max_running or sys.maxsize, speculation=speculation)
    held = weight_bytes if offload else kernels.packer.arena.taken_bytes
    held += kernels.adapter_packer.arena.taken_bytes
    return Engine(model, sized), Loaded(threads, digest, held, cost_path, offload, group, adapters)


def _offloaded_config(
    model: Model, options: EngineOptions, cost: StepCost, free: int, offload: Offload
) -> EngineConfig:
    workspace = max(sizing.WORKSPACE_BYTES, min(offload.budget, free - sizing.RESERVE_BYTES) // 2)
    most_tokens = min(options.step_tokens or sys.maxsize, sizing.most_step_tokens(model, workspace))
    layers, experts, top_k = model.expert_shape
    line = cost.line(most_tokens) if isinstance(cost, FittedCost) else None
    plan = offload.start(top_k, sum(work.weights for work in model.works) / layers, most_tokens, line)
    step_tokens = most_tokens if options.step_tokens else plan.step_tokens
    free -= max(step_tokens * sizing.token_workspace(model) - sizing.WORKSPACE_BYTES, 0)
    if options.expert_memory is None:
        capacity = sizing.capacity_for(model, options, free - sizing.RESERVE_BYTES, SPARE_KV_TOKENS)
    else:
        capacity = sizing.capacity_for(model, options, sizing.usual_room(free))
    cost = OffloadedCost(cost, offload.read_seconds, top_k / experts)
    speculation = Speculation(USUAL_DRAFT, offload.hidden_tokens, dense_tokens(top_k / experts))
    return EngineConfig(
        capacity, step_tokens, cost=cost, speculation=speculation, attention_tokens=plan.attention_tokens
    )


def _placement(
    kernels: CpuKernels,
    rank_info: RankInfo,
    offload: Offload | None,
    group: ExpertParallelGroup | None,
    overlap: str,
) -> Placement:
    if not group:
        return offload or ResidentExperts

    def spread(_: Kernels, weights: Sequence[GatedWeights]) -> Experts:
        own = [weights[expert] for expert in share_of(len(weights), rank_info.rank, rank_info.ranks)]
        share = offload(kernels, weights) if offload else ResidentShare(kernels, own)
        return group.layer(weights, partial(run_orders, kernels, share, overlap))

    return spread


def _build(
    config: ModelConfig, tensors: Tensors, kernels: CpuKernels, executor: Executor, placement: Placement
) -> Model:
    with kernels.packer.in_background(executor):
        model = config.build(tensors, kernels, placement)
        tensors.check_all_taken()
    return model


def _build_cached(
    config: ModelConfig, tensors: Tensors, kernels: CpuKernels, executor: Executor
) -> tuple[Model, str]:
    cache = PackedCache(tensors.files, kernels.numerics.label, _recipe(config, kernels), executor)
    if not (packed := cache.read()):
        with cache.building() as writable:
            if not (packed := cache.read()):  # Another process may have built it meanwhile.
                model = _build(config, tensors, kernels, executor, ResidentExperts)
                digest = tensors.digest(executor)
                if writable:
                    cache.write(kernels.packer.arena.blocks, digest)
                    cache.note_use()
                return model, digest
    cache.note_use()
    kernels.packer.arena = Arena(packed.memory)
    return _build(config, tensors, kernels, executor, ResidentExperts), packed.weights_digest


def _recipe(config: ModelConfig, kernels: CpuKernels) -> object:
    return [version("isobatch"), kernels.numerics, type(config).__name__, config]
