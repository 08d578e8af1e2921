"""The tree and recomputation: their sums, their noise, what they spend and how wrong they get."""

from fractions import Fraction
from itertools import product
from math import log, sqrt
from random import Random

import numpy as np
import pytest

from isobatch.privacy.choice import best_recomputation, choose, resume
from isobatch.privacy.mechanism import Query
from isobatch.privacy.recomputation import Recomputation
from isobatch.privacy.records import Records
from isobatch.privacy.sampler import Sampler
from isobatch.privacy.tree import Tree

STATISTICS = ["sums", "max", "select"]
# Coordinates have independent noise, so these stand for as many seeds. Their sensitivity squared is 2, so
# rho = 1 gives each the noise of one counter at rho = 0.5.
MANY = Records(3000, 1, 1)
NOTHING = np.zeros(MANY.size, int)


class Silent(Sampler):
    def gaussian(self, variance, size):
        return [0] * size

    def choose(self, scores, rate):
        return int(np.argmax(scores))


class Redrawing(Tree):
    def read(self):
        self._drawn = {}
        return super().read()


class Quiet(Tree):
    @property
    def variance(self):
        return super().variance * Fraction(3, 4)


def seeded(seed=0):
    return Sampler(Random(seed).randbytes)


def bits(size):
    return Records(size, 1, size)


def changing_leaders(horizon, size, run=7):
    """The coordinates take turns, and each turn but the first is long enough to take the lead."""
    turns = (np.sqrt(np.arange(horizon) / run)).astype(int) % size
    return np.eye(size, dtype=int)[turns]


def answers(mechanism, stream, times=None):
    found = []
    for t, record in enumerate(stream, 1):
        mechanism.add(record)
        if times is None or t in times:
            found.append(mechanism.read())
    return np.array(found)


def worst_error(statistic, found, stream):
    sums = stream.cumsum(axis=0)
    best = sums.max(axis=1, keepdims=True)
    if statistic == "select":
        return (best - np.take_along_axis(sums, found, axis=1)).max()
    return abs(found - (sums if statistic == "sums" else best)).max()


@pytest.mark.parametrize("horizon", [1, 37, 64])
@pytest.mark.parametrize("statistic", STATISTICS)
def test_tree_without_noise_is_exact(statistic, horizon):
    stream, query = changing_leaders(horizon, 3, run=1), Query(statistic, bits(3), horizon, 0.01)
    assert worst_error(statistic, answers(Tree(query, 1, Silent()), stream), stream) == 0
    assert worst_error(statistic, answers(Tree(query, 1, seeded(1)), stream), stream) > 0 or horizon == 1


@pytest.mark.parametrize("kind", [Tree, Recomputation])
def test_answers_cover_whole_periods_and_the_short_last_one(kind):
    mechanism = kind(Query("sums", bits(1), 8, 0.5), 3, Silent())
    assert answers(mechanism, np.ones((8, 1), int)).ravel().tolist() == [0, 0, 3, 3, 3, 6, 6, 8]
    with pytest.raises(ValueError, match="only 8 records"):
        mechanism.add(np.ones(1, int))


@pytest.mark.parametrize(("kind", "right"), [(Tree, True), (Quiet, False)])
def test_tree_has_neither_more_nor_less_noise_than_it_should(kind, right):
    assert (kind(Query("sums", bits(1), 1024, 0.5), 1, seeded()).variance == 11) == right
    errors = answers(kind(Query("sums", MANY, 1024, 1), 1, seeded()), [NOTHING] * 1023, {512, 1023})
    assert np.isclose(errors.std(axis=1), [3.32, 10.49], rtol=0.04).tolist() == [right, right]


def test_noising_each_output_or_each_record_is_three_times_worse():
    outputs = answers(Recomputation(Query("sums", MANY, 1024, 1), 1, seeded()), [NOTHING] * 1023, {1023})
    assert outputs.std() == pytest.approx(32, rel=0.04)
    # A record noised alone is a single release, and 1,023 of those add up.
    record = answers(Recomputation(Query("sums", MANY, 1, 1), 1, seeded()), [NOTHING])
    assert record.std() * sqrt(1023) == pytest.approx(32, rel=0.04)


@pytest.mark.parametrize(("kind", "shared"), [(Tree, 11), (Redrawing, 0)])
def test_answers_share_the_noise_of_their_common_intervals(kind, shared):
    tree = kind(Query("sums", MANY, 1024, 1), 1, seeded())
    covariance = np.cov(answers(tree, [NOTHING] * 4, {2, 3, 4}))
    assert covariance[0, 1] == pytest.approx(shared, abs=1.2)
    assert covariance[1, 2] == pytest.approx(0, abs=1.2)
    assert (tree.read() == tree.read()) == bool(shared)


@pytest.mark.parametrize("kind", [Tree, Recomputation])
@pytest.mark.parametrize("statistic", STATISTICS)
def test_noise_is_drawn_on_reading_and_only_once(kind, statistic):
    query, no_randomness = Query(statistic, bits(4), 100, 0.01), Sampler(lambda _: pytest.fail("a draw"))
    unread = kind(query, 5, no_randomness)
    answers(unread, changing_leaders(35, 4), times=())
    mechanism = resume(query, unread.state(), seeded())
    first = mechanism.read()
    restarted = resume(query, mechanism.state(), no_randomness)
    assert answers(restarted, changing_leaders(4, 4)).tolist() == [first] * 4
    with pytest.raises(pytest.fail.Exception, match="a draw"):
        answers(restarted, changing_leaders(1, 4))


@pytest.mark.parametrize(("kind", "private"), [(Tree, True), (Quiet, False)])
@pytest.mark.parametrize("records", [bits(4), Records(4, 100, 100**2)])
def test_replacing_a_record_costs_the_tree_at_most_rho(kind, private, records):
    def intervals(position, record):
        stream = np.zeros((16, 4), int)
        stream[position] = record
        found = [np.zeros(4, int), *answers(kind(query, 1, seeded()), stream)]
        return np.array([found[t] - found[t & (t - 1)] for t in range(1, 17)])

    query = Query("sums", records, 16, 0.5)
    tree = kind(query, 1, seeded())
    # Far out of range, as from a wrong caller.
    one, other = ([9] * 4, [-9] * 4) if records.cap == 1 else ([999, 0, 0, 0], [-999, 999, 0, 0])
    changes = [intervals(position, one) - intervals(position, other) for position in range(16)]
    # Only left halves are ever read, so just the first record meets an interval on every level.
    altered = [change.any(axis=1).sum() for change in changes]
    assert altered[0] == max(altered) == tree.levels == 5
    assert (max(int((change**2).sum()) for change in changes) / (2 * tree.variance) <= 0.5) == private


@pytest.mark.parametrize("statistic", ["sums", "max"])
def test_recomputation_spends_all_of_rho_and_no_more(statistic):
    def run(first):
        return answers(Recomputation(query, 4, seeded()), [first, *[np.zeros(3, int)] * 9], {4, 8, 10})

    query = Query(statistic, Records(3, 5, 75), 10, 0.5)
    change = run(np.full(3, 5)) - run(np.zeros(3, int))
    assert int((change**2).sum()) / (2 * Recomputation(query, 4, seeded()).variance) == 0.5


def test_recomputed_maximum_has_the_noise_of_one_counter():
    mechanism = Recomputation(Query("max", bits(64), 3000, 0.5), 1, seeded())
    assert answers(mechanism, np.zeros((3000, 64), int)).std() == pytest.approx(sqrt(3000), rel=0.04)


@pytest.mark.parametrize("cap", [1, 100])
def test_selection_odds(cap):
    releases, gap, epsilon = 5000, 4, 0.5
    query = Query("select", Records(2, cap, cap**2), releases, releases * epsilon**2 / 2)
    stream = np.zeros((releases, 2), int)
    stream[:gap, 1] = cap
    share = answers(Recomputation(query, 1, seeded()), stream)[gap:].mean()
    # Leaving out the half, which would double the cost in epsilon, gives 2.
    assert log(share / (1 - share)) == pytest.approx(epsilon * gap / 2, abs=0.1)


def test_known_bounds_and_the_choice_that_flips():
    for size, tree_bound, winner in [(1, 92, "tree"), (64, 840, "recomputation")]:
        query = Query("max", bits(size), 65_536, 0.5)
        assert Tree(query, 1, seeded()).error_bound == pytest.approx(tree_bound, rel=0.01)
        assert best_recomputation(query, seeded()).error_bound == pytest.approx(210, rel=0.01)
        assert choose(query, seeded()).name == winner


@pytest.mark.parametrize("statistic", STATISTICS)
@pytest.mark.parametrize("make", [lambda query, sampler: Tree(query, 1, sampler), best_recomputation])
def test_errors_stay_within_the_bound_while_the_leader_changes(statistic, make):
    def error(rho, seed):
        mechanism = make(Query(statistic, bits(2), 500, rho), seeded(seed))
        return worst_error(statistic, answers(mechanism, stream), stream)

    stream = changing_leaders(500, 2)
    bound = make(Query(statistic, bits(2), 500, 20), seeded()).error_bound
    assert max(error(20, seed) for seed in range(4)) <= bound < error(0.001, 0)


@pytest.mark.parametrize("records", [Records(3, 3, 27), Records(3, 3, 9), Records(3, 3, 2)])
def test_no_two_clipped_records_are_further_apart_than_the_sensitivity(records):
    def widest(vectors):
        return ((vectors[:, None] - vectors) ** 2).sum(axis=2).max()

    raw = np.array(list(product([-2, 0, 1, 2, 3, 50], repeat=3)))
    clipped = np.array([records.clip(record) for record in raw])
    assert widest(clipped) <= records.sensitivity_squared < widest(raw)
    allowed = (raw >= 0).all(axis=1) & (raw <= 3).all(axis=1) & ((raw**2).sum(axis=1) <= records.norm_squared)
    assert ((clipped == raw).all(axis=1) == allowed).all()


@pytest.mark.parametrize("record", [np.zeros(2, int), np.zeros((1, 3), int), np.full(3, np.nan)])
def test_malformed_records_are_refused(record):
    with pytest.raises(ValueError, match="3 integers"):
        bits(3).clip(record)
