"""An engine on a GPU, with its experts and its KV pool in the host's memory if they must be."""

import logging
import sys
from concurrent.futures import ThreadPoolExecutor

import torch

from isobatch import machine
from isobatch.checkpoint.tensors import Tensors
from isobatch.engine.cost import rough_cost
from isobatch.engine.engine import Engine
from isobatch.errors import SetupError, gigabytes
from isobatch.experts.hosted import BUFFERS, Hosting
from isobatch.experts.resident import ResidentExperts
from isobatch.kernels.gpu.device import Device
from isobatch.kernels.gpu.hosted import HostedKernels
from isobatch.kernels.gpu.kernels import GpuKernels
from isobatch.kernels.gpu.replay import Replay
from isobatch.kernels.interface import Precision
from isobatch.layers.attention import KvState
from isobatch.layers.recurrent import SlotState
from isobatch.loading import sizing
from isobatch.loading.devices import need_gpu
from isobatch.loading.options import EngineOptions
from isobatch.loading.placement import survey
from isobatch.models.decoder import Decoder
from isobatch.models.registry import Config, Model

log = logging.getLogger(__name__)

# Guesses that suit the cards since Ampere to within a small factor.
OPERATIONS_FOR_A_PROCESSOR, BYTES_FOR_A_PROCESSOR = 2e12, 15e9
# An offloaded expert hides its copy only with thousands of rows.
STEP_TOKENS, HOSTED_STEP_TOKENS = 4096, 65536
KV_TOKENS = 1 << 20
# Of the GPU's memory: what the weights may take, and the buffers if the experts do not fit in that.
WEIGHTS_SHARE, BUFFERS_SHARE = 0.8, 0.3


def load_on_gpu(
    name: str, config: Config, tensors: Tensors, precision: Precision, options: EngineOptions, threads: int
) -> tuple[Engine, str, int]:
    """The engine, the checkpoint's digest and the weights' bytes."""
    need_gpu("The GPU", precision)  # Only now is it known what `auto` means.
    gpu = Device()
    free = gpu.free_memory()
    weight_bytes, budget = _place(name, config, tensors, precision, options, free)
    hosted = budget or options.cpu_attention
    kernels = HostedKernels(precision, threads, gpu) if hosted else GpuKernels(precision, gpu)
    try:
        with ThreadPoolExecutor(threads) as executor:
            model = config.build(tensors, kernels, Hosting(kernels, budget) if budget else ResidentExperts)
            digest = tensors.digest(executor)
        return engine_on_gpu(model, kernels, options), digest, weight_bytes
    except torch.OutOfMemoryError as error:
        raise SetupError(f"{name} and its KV pool do not fit in the GPU's {gigabytes(free)}.") from error


def engine_on_gpu(model: Model, kernels: GpuKernels, options: EngineOptions) -> Engine:
    gpu, hosted, free = kernels.gpu, isinstance(kernels, HostedKernels), kernels.gpu.free_memory()
    plain = isinstance(model, Decoder) and all(
        isinstance(state, KvState | SlotState) for state in model.states
    )
    if options.cpu_attention and not plain:
        raise SetupError("--cpu-attention is for decoders with ordinary or latent attention.")
    most_tokens = sizing.most_step_tokens(model, free // 8)
    step_tokens = min(options.step_tokens or (HOSTED_STEP_TOKENS if hosted else STEP_TOKENS), most_tokens)
    room, each = free // 2, sizing.footprint(model)
    if hosted and not each.slot_bytes:  # Two layers' pages must fit the GPU, and all the host.
        room = min(room * len(model.states) // BUFFERS, sizing.usual_room(machine.available_memory()))
    # Memory that a GPU is given is taken at once, and so is the interpreter's.
    tokens = KV_TOKENS if gpu.is_real else sizing.LEAST_KV_TOKENS
    capacity = sizing.capacity_for(model, options, room, tokens, None if hosted else free)
    cost = rough_cost(
        model, OPERATIONS_FOR_A_PROCESSOR * gpu.processors, BYTES_FOR_A_PROCESSOR * gpu.processors
    )
    engine = Engine(model, capacity, step_tokens, options.max_running or sys.maxsize, cost)
    engine.cpu_share = options.cpu_attention or 0.0
    if isinstance(model, Decoder) and not hosted:
        engine.runner.replay = Replay(gpu, engine.runner.through)
    return engine


def _place(
    name: str, config: Config, tensors: Tensors, precision: Precision, options: EngineOptions, free: int
) -> tuple[int, int | None]:
    """The weights' bytes, and the GPU's budget for experts if they stay in the host's memory."""
    model, budget = survey(config, tensors, precision), options.expert_bytes()
    experts = model.expert_bytes * model.layers * model.experts
    if budget is None:
        budget = experts if model.dense_bytes + experts <= WEIGHTS_SHARE * free else int(BUFFERS_SHARE * free)
    elif not experts:
        log.warning("%s has no experts, so --expert-memory changes nothing.", name)
    elif budget < model.expert_bytes:
        raise SetupError(
            f"--expert-memory is {budget:,} bytes, and one expert of {name} takes {model.expert_bytes:,}."
        )
    if (needed := model.dense_bytes + min(budget, experts)) > WEIGHTS_SHARE * free:
        raise SetupError(
            f"{name} needs {gigabytes(needed)} in {precision}, and the GPU has {gigabytes(free)}."
        )
    if budget >= experts:
        return needed, None
    if experts > machine.available_memory():
        raise SetupError(
            f"The experts of {name} take {gigabytes(experts)}, which the host's memory cannot hold."
        )
    log.info("The experts and the KV pool stay in the host's memory, with %s on the GPU.", gigabytes(budget))
    return model.dense_bytes + experts, budget
