"""The check that a GPU passes before it is trusted: a small MoE, beside the CPU and beside itself."""

from functools import partial

import msgspec
import numpy as np

from isobatch.checkpoint.random import RandomTensors
from isobatch.engine.config import EngineConfig
from isobatch.engine.engine import Engine
from isobatch.engine.request import Request
from isobatch.experts.resident import ResidentExperts
from isobatch.kernels.cpu import CpuKernels
from isobatch.kernels.gpu.kernels import GpuKernels
from isobatch.kernels.gpu.replay import Replay
from isobatch.kernels.interface import Kernels
from isobatch.models.registry import FAMILIES
from isobatch.step import Capacity

FIELDS = {
    "vocab_size": 256,
    "hidden_size": 128,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "max_position_embeddings": 256,
}
# They lie on both sides of a block of keys and of a tile of rows.
LENGTHS, CHUNK = (5, 63, 70), 83
# Of the mean difference in log probability. A wrong kernel gives about 1.
TOLERANCES = {"f32": 1e-3, "bf16": 0.05, "int8": 0.1}


def fault_of(kernels: GpuKernels) -> str | None:
    rng = np.random.default_rng(0)
    prompts = [rng.integers(256, size=length).tolist() for length in LENGTHS]
    requests = [Request(i, prompt, 3, logprobs=0, score_prompt=True) for i, prompt in enumerate(prompts)]
    engine = _engine(kernels)
    alone = [scores_of(engine, [request])[0] for request in requests]
    engine = engine.variant(step_tokens=CHUNK, graphs=partial(Replay, kernels.gpu))
    if scores_of(engine, requests) != alone:
        return "the GPU's results followed the batch in the start-up check"
    expected = scores_of(_engine(CpuKernels(kernels.numerics, 1)), requests)
    if not distance(requests, alone, expected) < TOLERANCES[kernels.numerics.precision]:
        return "the GPU's results were too far from the CPU's in the start-up check"
    return None


def scores_of(engine: Engine, requests: list[Request]) -> list[list[float]]:
    """From an empty cache, each request's log probabilities: any of its prompt, and then its answer's."""
    found: dict[object, list[float]] = {}
    engine.clear()
    for update in engine.run(requests):
        scores = found.setdefault(update.id, [score.logprob for score in update.prompt_scores])
        scores.append(update.score.logprob if update.score else float("nan"))
    return [found[request.id] for request in requests]


def distance(requests: list[Request], ours: list[list[float]], theirs: list[list[float]]) -> float:
    """Over the prompts that were scored, since answers may part at a near tie."""
    ends = [len(request.prompt) - 1 if request.score_prompt else 0 for request in requests]
    pairs = zip(ours, theirs, ends, strict=True)
    return float(np.abs(np.concatenate([np.subtract(a[:end], b[:end]) for a, b, end in pairs])).mean())


def _engine(kernels: Kernels) -> Engine:
    model = msgspec.convert(FIELDS, FAMILIES["granitemoe"]).build(RandomTensors(), kernels, ResidentExperts)
    return Engine(model, EngineConfig(Capacity(32), 256, len(LENGTHS)))
