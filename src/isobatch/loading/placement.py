"""Whether a model's experts fit in memory, and how much of them to keep there if they do not."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

from isobatch import machine
from isobatch.checkpoint.tensors import Tensors
from isobatch.errors import SetupError, gigabytes, plural
from isobatch.experts.interface import Experts, share_of
from isobatch.experts.planner import LEAST_BUFFER
from isobatch.experts.resident import ResidentExperts
from isobatch.kernels.codings import WIDENED_BITS
from isobatch.kernels.cpu import CpuKernels
from isobatch.kernels.interface import GatedWeights, Kernels
from isobatch.kernels.memory import EmptyArena
from isobatch.kernels.numerics import Numerics
from isobatch.layers.interface import Footprint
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
    """Of the largest."""
    routed_bytes: int
    layers: int
    experts: int
    """In each of the layers that have any."""
    footprint: Footprint
    widened_experts: int = 0
    """Those whose weights the kernels cannot keep as they are."""


def survey(config: ModelConfig, tensors: Tensors, numerics: Numerics) -> Survey:
    """Builds the model without packing it."""
    kernels, found = CpuKernels(numerics, 1), list[Sequence[GatedWeights]]()
    kernels.packer.arena = EmptyArena()

    def note(_: Kernels, weights: Sequence[GatedWeights]) -> Experts:
        found.append(weights)
        return ResidentExperts.__new__(ResidentExperts)  # It never runs.

    footprint = config.build(tensors, kernels, note).footprint
    tensors.check_all_taken()
    dense = kernels.packer.arena.taken_bytes
    if not found:
        return Survey(dense, 0, 0, 0, 0, footprint)
    experts = [expert for layer in found for expert in layer]
    forms = list(map(kernels.expert_form, experts if numerics.keeps_codes else experts[:1]))
    sizes = [form.bytes for form in forms] * (len(experts) // len(forms))
    widened = sum(form.widens for form in forms)
    return Survey(dense, max(sizes), sum(sizes), len(found), len(found[0]), footprint, widened)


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
    budget = options.expert_bytes()
    if budget is None and rank_info.ranks == 1 and not tensors.is_quantised:
        whole = int(tensors.parameters().total() * BYTES_PER_WEIGHT[numerics.precision])
        if rank_info.fits(whole):
            return whole, None
    model = survey(config, tensors, numerics)
    if numerics.keeps_codes and not rank_info.rank:
        _tell_of_widening(name, tensors, model)
    own = len(share_of(model.experts, rank_info.rank, rank_info.ranks))
    share = model.routed_bytes * own // max(model.experts, 1)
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
            f"and this machine has {gigabytes(rank_info.total)}{each}. "
            "`isobatch info --model` says what each precision needs."
        )
    if options.expert_memory is None and budget < share:
        log.info(
            "%s does not fit in memory, so its experts will stream from disk, with --expert-memory %s.",
            name,
            gigabytes(budget).replace(" ", ""),
        )
    return needed, budget if budget < share else None


def _tell_of_widening(name: str, tensors: Tensors, model: Survey) -> None:
    if tensors.widened:
        kinds, weights, sizes = zip(*tensors.widened.values(), strict=True)
        log.info(
            "%s has weights in %s, which are widened to 8 bits: %s in place of %s, and slower than 4 bits.",
            name,
            ", ".join(sorted(set(kinds))),
            gigabytes(int(sum(weights) * WIDENED_BITS / 8)),
            gigabytes(sum(sizes)),
        )
    if model.widened_experts:
        log.info(
            "%s of %s are unquantised or in activation order, and are rounded to 8 bits. All take %s.",
            plural(model.widened_experts, "expert"),
            name,
            gigabytes(model.routed_bytes),
        )


def _budget_for(model: Survey, share: int, rank_info: RankInfo, kv_tokens: int) -> int:
    if rank_info.fits(model.dense_bytes + share):
        return share
    # The more must be read, the better memory serves as KV, since more sequences then share each read.
    spare = rank_info.free - model.dense_bytes - RESERVE_BYTES
    pool = min(max(share - spare, 0) + share // 8, 5 * spare // 6)
    budget = spare - max(pool, pages_for(kv_tokens) * model.footprint.page_bytes)
    least = LEAST_BUFFER * model.expert_bytes
    # With nothing to spare in either case, the simpler one is as likely to work.
    return share if budget < least and model.dense_bytes + share <= rank_info.total else max(budget, least)
