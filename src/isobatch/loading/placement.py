"""Whether a model's experts fit in memory, and how much of them to keep there if they do not."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

from isobatch import machine
from isobatch.checkpoint.tensors import Tensors
from isobatch.errors import SetupError, gigabytes
from isobatch.experts.interface import Experts, share_of
from isobatch.experts.planner import LEAST_BUFFER
from isobatch.experts.resident import ResidentExperts
from isobatch.kernels.cpu import CpuKernels
from isobatch.kernels.interface import GatedWeights, Kernels
from isobatch.kernels.memory import EmptyArena
from isobatch.kernels.numerics import Numerics
from isobatch.loading.options import EngineOptions
from isobatch.loading.sizing import RESERVE_BYTES
from isobatch.models.common import ModelConfig
from isobatch.step import pages_for

log = logging.getLogger(__name__)

BYTES_PER_WEIGHT = {"f32": 4, "bf16": 2, "int8": 1, "int4": 0.6}


class RankInfo(NamedTuple):
    """An engine's expert-parallel rank, and the memory that it may count on."""

    rank: int
    ranks: int
    free: int
    total: int

    @classmethod
    def here(cls, rank: int = 0, ranks: int = 1, sharers: int = 1) -> "RankInfo":
        """`sharers` ranks are on this machine, and none has begun to load."""
        total = machine.total_memory()
        return cls(rank, ranks, min(machine.available_memory(), total) // sharers, total // sharers)

    def fits(self, weights: int) -> bool:
        """Whether so many bytes of weights fit, with a little more for the KV pool."""
        return weights * 33 // 32 + RESERVE_BYTES <= self.free


class Survey(NamedTuple):
    """What a model would take, packed."""

    dense_bytes: int
    """All but the routed experts."""
    expert_bytes: int
    layers: int
    experts: int
    """In each of the layers that have any."""
    page_bytes: int


def survey(config: ModelConfig, tensors: Tensors, numerics: Numerics) -> Survey:
    """Builds the model without packing it."""
    kernels, found = CpuKernels(numerics, 1), list[Sequence[GatedWeights]]()
    kernels.packer.arena = EmptyArena()

    def note(_: Kernels, weights: Sequence[GatedWeights]) -> Experts:
        found.append(weights)
        return ResidentExperts.__new__(ResidentExperts)  # It never runs.

    page_bytes = config.build(tensors, kernels, note).footprint.page_bytes
    tensors.check_all_taken()
    dense = sum(map(len, kernels.packer.arena.blocks))
    if not found:
        return Survey(dense, 0, 0, 0, page_bytes)
    return Survey(dense, kernels.expert_form(found[0][0]).bytes, len(found), len(found[0]), page_bytes)


def check_ranks(name: str, model: Survey, ranks: int) -> None:
    if ranks > max(model.experts, 1):
        has = f"{model.experts} experts in a layer" if model.experts else "no experts to spread"
        raise SetupError(f"--expert-ranks is {ranks}, but {name} has {has}.")


def check_budget(name: str, model: Survey, budget: int) -> None:
    if not model.experts:
        log.warning("%s has no experts, so --expert-memory changes nothing.", name)
    elif budget < model.expert_bytes:
        raise SetupError(
            f"--expert-memory is {budget:,} bytes, and one expert of {name} takes {model.expert_bytes:,}."
        )


def place(
    name: str,
    config: ModelConfig,
    tensors: Tensors,
    numerics: Numerics,
    options: EngineOptions,
    rank_info: RankInfo,
) -> tuple[int, int | None]:
    """The weights' bytes, and the budget for the experts if they are to stay on disk."""
    budget, whole = (
        options.expert_bytes(),
        int(tensors.parameters().total() * BYTES_PER_WEIGHT[numerics.precision]),
    )
    if budget is None and rank_info.ranks == 1 and rank_info.fits(whole):
        return whole, None
    model = survey(config, tensors, numerics)
    share = model.expert_bytes * model.layers * len(share_of(model.experts, rank_info.rank, rank_info.ranks))
    if budget is None:
        budget = _budget_for(model, share, rank_info, options.kv_tokens or 0)
    else:
        check_budget(name, model, budget)
    needed = model.dense_bytes + min(budget, share)
    if needed > rank_info.total:
        kept = f", with {gigabytes(budget)} of its experts in memory" if budget < share else ""
        each = f" for each of {rank_info.ranks} ranks" if rank_info.ranks > 1 else ""
        raise SetupError(
            f"{name} needs {gigabytes(needed)} in {numerics.precision}{kept}, "
            f"and this machine has {gigabytes(rank_info.total)}{each}."
        )
    if options.expert_memory is None and budget < share:
        log.info(
            "%s does not fit in memory, so its experts will stream from disk, with --expert-memory %s.",
            name,
            gigabytes(budget).replace(" ", ""),
        )
    return needed, budget if budget < share else None


def _budget_for(model: Survey, share: int, rank_info: RankInfo, kv_tokens: int) -> int:
    if rank_info.fits(model.dense_bytes + share):
        return share
    # The more must be read, the better memory serves as KV, since more sequences then share each read.
    spare = rank_info.free - model.dense_bytes - RESERVE_BYTES
    pool = min(max(share - spare, 0) + share // 8, 2 * spare // 3)
    budget = spare - max(pool, pages_for(kv_tokens) * model.page_bytes)
    least = LEAST_BUFFER * model.expert_bytes
    # With nothing to spare in either case, the simpler one is as likely to work.
    return share if budget < least and model.dense_bytes + share <= rank_info.total else max(budget, least)
