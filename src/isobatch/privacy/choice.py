"""Picks a mechanism and its period from the error bounds. A choice that looked at the data would leak it."""

from collections.abc import Iterator

from isobatch.privacy.mechanism import Mechanism, MechanismState, Query
from isobatch.privacy.recomputation import Recomputation
from isobatch.privacy.sampler import Sampler
from isobatch.privacy.tree import Tree


def choose(query: Query, sampler: Sampler) -> Mechanism:
    # Leaves shorter than the stride would add levels, and so noise, for answers that nobody reads.
    tree, recomputation = Tree(query, query.stride, sampler), best_recomputation(query, sampler)
    return tree if tree.error_bound <= recomputation.error_bound else recomputation


def best_recomputation(query: Query, sampler: Sampler) -> Recomputation:
    candidates = (Recomputation(query, period, sampler) for period in _periods(query))
    return min(candidates, key=lambda mechanism: mechanism.error_bound)


def resume(query: Query, state: MechanismState, sampler: Sampler) -> Mechanism:
    """Keeps the saved choice: another would spend the budget again on the same records."""
    mechanism = (Tree if state.name == Tree.name else Recomputation)(query, state.period, sampler)
    mechanism.restore(state)
    return mechanism


def _periods(query: Query) -> Iterator[int]:
    """Whole strides, about 3% apart. The bound is flat near its least, so a finer search gains little."""
    strides, most = 1, query.periods(query.stride)
    while strides < most:
        yield strides * query.stride
        strides += 1 + strides // 32
    yield query.horizon
