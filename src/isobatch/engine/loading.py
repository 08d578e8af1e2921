"""From a model's files and the options to an engine that suits this machine."""

import sys
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass
from importlib.metadata import version
from typing import cast

from isobatch import machine
from isobatch.checkpoint.files import ModelFiles
from isobatch.checkpoint.packed_cache import PackedCache
from isobatch.checkpoint.tensors import Tensors
from isobatch.engine.cost import rough_cost
from isobatch.engine.engine import Engine
from isobatch.engine.options import EngineOptions
from isobatch.engine.sizing import best_step_tokens, capacity_for, gigabytes, most_step_tokens
from isobatch.errors import SetupError
from isobatch.experts.resident import ResidentExperts
from isobatch.kernels.cpu import CpuKernels
from isobatch.kernels.interface import Precision
from isobatch.kernels.memory import Arena
from isobatch.models.registry import Config, Model

LOADING_THREADS = 16
BYTES_PER_WEIGHT = {"f32": 4, "bf16": 2, "int8": 1}


@dataclass(frozen=True)
class Loaded:
    engine: Engine
    threads: int
    weights_digest: str


def load_engine(files: ModelFiles, config: Config, options: EngineOptions) -> Loaded:
    tensors = Tensors(files.name, files.weight_files())
    precision = precision_of(tensors, options)
    needed, total = tensors.parameters().total() * BYTES_PER_WEIGHT[precision], machine.total_memory()
    if needed > total:
        raise SetupError(
            f"{files.name} needs {gigabytes(needed)} in {precision}, and this machine has {gigabytes(total)}."
        )
    threads = options.threads or machine.usable_cores()
    kernels = CpuKernels(precision, threads)
    with ThreadPoolExecutor(min(threads, LOADING_THREADS)) as executor:
        # Only quantising is worth a copy on disk. The other precisions pack as fast as the file is read.
        build = _build_cached if precision == "int8" else _build
        model, digest = build(config, tensors, kernels, executor)
    engine = Engine(
        model,
        capacity_for(model, options),
        min(options.step_tokens or best_step_tokens(model), most_step_tokens(model)),
        options.max_running or sys.maxsize,
        rough_cost(model, kernels.peak_rate(seconds=0.002, trials=3)),
    )
    return Loaded(engine, threads, digest)


def precision_of(tensors: Tensors, options: EngineOptions) -> Precision:
    stored = tensors.parameters()
    usual = "f32" if 2 * stored["f32"] > stored.total() else "bf16"
    return cast(Precision, usual if options.precision == "auto" else options.precision)


def _build(config: Config, tensors: Tensors, kernels: CpuKernels, executor: Executor) -> tuple[Model, str]:
    with kernels.packer.in_background(executor):
        model = config.build(tensors, kernels, ResidentExperts)
        tensors.check_all_taken()
    return model, tensors.digest(executor)


def _build_cached(
    config: Config, tensors: Tensors, kernels: CpuKernels, executor: Executor
) -> tuple[Model, str]:
    recipe = [version("isobatch"), kernels.numerics_version, type(config).__name__, config]
    cache = PackedCache(tensors.files, kernels.precision, recipe, executor)
    if not (packed := cache.read()):
        with cache.building() as writable:
            if not (packed := cache.read()):  # Another process may have built it meanwhile.
                model, digest = _build(config, tensors, kernels, executor)
                if writable:
                    cache.write(kernels.packer.arena.blocks, digest)
                return model, digest
    kernels.packer.arena = Arena(packed.memory)
    return config.build(tensors, kernels, ResidentExperts), packed.weights_digest
