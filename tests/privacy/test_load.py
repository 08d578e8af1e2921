"""Expert load as the server sees it: records, publications, epochs and restarts."""

import copy
import json
from fractions import Fraction
from random import Random

import msgspec
import numpy as np
import pytest

from isobatch.errors import SetupError
from isobatch.privacy.accounting import epsilon_for
from isobatch.privacy.load import FIELDS, Budget, ExpertLoad, Shape
from isobatch.privacy.sampler import Sampler

SHAPE = Shape(2, 3, 2)
BUDGET = Budget(50, 1e-6, 1000)
# Three tokens.
COUNTS = np.array([[2, 2, 2], [1, 2, 3]])
SHARES = np.array([[0.66, 0.66, 0.66], [0.33, 0.66, 1]])
# So large that no noise is left.
NO_PRIVACY = Budget(1e12, 1e-6, 10)


def make(budget=BUDGET, saved=None, identity="", seed=0, shape=SHAPE):
    return ExpertLoad(shape, budget, saved, identity, sampler=Sampler(Random(seed).randbytes))


def feed(load, requests, counts=COUNTS):
    for _ in range(requests):
        load.add(load.record_of(counts))
    return load


def values(load):
    return [load.published[field]["value"] for field in FIELDS]


@pytest.mark.parametrize("counts", [COUNTS, COUNTS * 10**6, COUNTS.astype(np.uint8)])
def test_a_request_counts_by_its_shares_whatever_its_length(counts):
    assert values(feed(make(NO_PRIVACY), 1, counts)) == [SHARES.tolist(), 1, {"layer": 1, "expert": 2}]


@pytest.mark.parametrize("counts", [[[0, 0, 0]] * 2, [[9, 0, 0]] * 2, [[5, 5, -10]] * 2, [[2**62] * 3] * 2])
def test_impossible_counts_stay_within_one_request(counts):
    # The empty requests lift the clamp on published values, which would hide a failure.
    load = feed(feed(make(NO_PRIVACY), 9, 0 * COUNTS), 1, np.array(counts))
    shares = np.array(values(load)[0])
    assert 0 <= shares.min() <= shares.max() <= 1
    assert (shares**2).sum() <= SHAPE.slots * SHAPE.layers


@pytest.mark.parametrize("counts", [COUNTS.T, COUNTS / 2])
def test_malformed_counts_change_nothing(counts):
    load = feed(make(NO_PRIVACY), 10)
    before = load.save()
    with pytest.raises(ValueError, match="cannot take counts"):
        load.add(load.record_of(counts))
    assert load.save() == before


@pytest.mark.parametrize("epsilon", [0.001, 4, 1000])
@pytest.mark.parametrize("horizon", [1, 3, 2047, 2**30])
def test_every_allowed_budget_publishes_within_it(epsilon, horizon):
    load = make(Budget(epsilon, 1e-6, horizon))
    assert values(load) == [[[0] * 3] * 2, 0, {"layer": 0, "expert": 0}]
    published = feed(load, 3).published
    assert json.loads(json.dumps(published, allow_nan=False)) == published
    assert set(published) == {"epoch", "horizon", "requests", "unit", "budget", *FIELDS}
    for field in FIELDS:
        assert set(published[field]) == {"value", "mechanism", "error_bound", "confidence", "unit", "budget"}
        assert published[field]["confidence"] == 0.95
        assert 0 < published[field]["error_bound"] <= horizon
    assert sum(Fraction(published[field]["budget"]["rho"]) for field in FIELDS) <= published["budget"]["rho"]
    assert epsilon_for(published["budget"]["rho"], 1e-6) <= epsilon == published["budget"]["epsilon"]


@pytest.mark.parametrize("budget", [(0, 1e-6, 1), (np.nan, 1e-6, 1), (1, 0, 1), (1, 1, 1), (1, 1e-6, 0)])
def test_meaningless_budgets_are_refused(budget):
    with pytest.raises(SetupError, match="positive epsilon"):
        make(Budget(*budget))


def test_publications_come_at_each_stride_and_at_the_end_of_an_epoch():
    load, times = make(Budget(50, 1e-6, 3074)), []
    for t in range(1, 3078):
        shown, before = load.published, copy.deepcopy(load.published) if t > 3060 else load.published
        if load.add(load.record_of(COUNTS)):
            times.append((t, load.published["epoch"], load.published["requests"]))
            assert abs(values(load)[0] - times[-1][2] * SHARES).max() <= shown["load"]["error_bound"]
            assert abs(values(load)[1] - times[-1][2]) <= shown["peak_load"]["error_bound"]
        else:
            assert load.published is shown
        assert shown == before
    assert times == [*((t, 1, t) for t in range(3, 3074, 3)), (3074, 1, 3074), (3077, 2, 3)]


def test_a_new_epoch_has_fresh_sums():
    load = feed(make(NO_PRIVACY, feed(make(NO_PRIVACY), 10).save()), 1)
    assert (load.published["epoch"], values(load)[0]) == (2, SHARES.tolist())


def test_the_noise_is_what_the_published_budget_pays_for():
    shape, requests = Shape(40, 50, 25), 128
    load = feed(make(Budget(1000, 1e-6, 2**17), shape=shape), requests, np.ones((40, 50), int))
    field = load.published["load"]
    assert field["mechanism"] == "tree"
    # One interval of a tree with 1,024 leaves, in which a request has sensitivity^2 = 2 * slots * layers.
    variance = 2 * 25 * 40 * 11 / (2 * field["budget"]["rho"])
    assert np.var(np.array(field["value"]) - requests / 2) == pytest.approx(variance, rel=0.1)


def test_a_restart_changes_nothing():
    budget, sampler = Budget(50, 1e-6, 4096), Sampler(Random(0).randbytes)
    steady, restarted = make(budget), ExpertLoad(SHAPE, budget, sampler=sampler)
    for _ in range(50):
        assert steady.add(steady.record_of(COUNTS)) == restarted.add(restarted.record_of(COUNTS))
        restarted = ExpertLoad(SHAPE, budget, restarted.save(), sampler=sampler)
        assert restarted.published == steady.published
    assert restarted.save() == steady.save()
    assert values(feed(make(budget, seed=1), 50)) != values(steady)


@pytest.mark.parametrize(
    "change", [{"shape": Shape(3, 2, 1)}, {"budget": Budget(51, 1e-6, 1000)}, {"identity": "another"}]
)
def test_other_settings_open_the_next_epoch(change):
    saved = feed(make(), 5).save()
    assert make(saved=saved, **change).published == make(**change).published | {"epoch": 2}
    assert make(saved=saved).published["requests"] == 5


def test_damage_anywhere_is_refused():
    saved = feed(make(), 5).save()
    for at in range(len(saved)):
        for damaged in (saved[:at], saved[:at] + bytes([saved[at] ^ 0x81]) + saved[at + 1 :]):
            with pytest.raises(SetupError, match="saved privacy statistics"):
                make(saved=damaged)


def test_newer_state_is_refused():
    assert msgspec.msgpack.decode(make().save())["version"] == 1
    with pytest.raises(SetupError, match="format 2"):
        make(saved=msgspec.msgpack.encode({"version": 2}))
