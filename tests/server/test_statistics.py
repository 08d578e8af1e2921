"""The order in which records enter the private statistics."""

from contextlib import ExitStack, closing

import numpy as np
import pytest

from isobatch.privacy.load import ExpertLoad, Shape
from isobatch.privacy.tree import Tree
from isobatch.server.storage.database import Database
from isobatch.server.tenants.statistics import Statistics
from support.batches import completion
from support.servers import until
from support.tiny import edit_json

SHAPE, HORIZON = Shape(1, 2, 1), 64
LEFT, RIGHT = np.array([[1, 0]]), np.array([[0, 1]])


@pytest.fixture
def entered(monkeypatch):
    records, real = [], ExpertLoad.add
    monkeypatch.setattr(ExpertLoad, "add", lambda self, record: records.append(record) or real(self, record))
    return records


def spent(first, second, tree):
    """The rho that tells two streams apart: each interval's squared change over twice its variance."""
    change = np.array(first, np.int64) - np.array(second, np.int64)
    levels = (change.reshape(-1, 1 << level, 2).sum(axis=1) for level in range(tree.levels))
    return sum((sums**2).sum() for sums in levels) / (2 * tree.variance)


@pytest.mark.parametrize("replacement", [RIGHT, None], ids=["other text", "a failure"])
def test_a_request_that_ends_later_moves_no_other(tmp_path, entered, replacement):
    def stream(name, loads, order):
        with closing(Database(tmp_path / name)) as database, ExitStack() as stack:
            statistics = Statistics(database, SHAPE, 4, HORIZON, "")
            numbers = [stack.enter_context(statistics.arrival(False)) for _ in loads]
            for i in order:
                statistics.count_request(numbers[i], loads[i])
                statistics.update()
        assert statistics.published["requests"] == HORIZON
        return entered[-HORIZON:], statistics._private._mechanisms["load"]

    loads = [LEFT if i % 3 else RIGHT for i in range(1, HORIZON + 1)]
    late = [*range(1, HORIZON), 0]
    first, tree = stream("first", loads, range(HORIZON))
    second, _ = stream("second", [replacement, *loads[1:]], late)
    tree = Tree(tree.query, 1, None)
    assert 0 < spent(first, second, tree) <= tree.query.rho
    assert spent(first, [second[i] for i in late], tree) > 3 * tree.query.rho  # The control: as they ended.


def test_a_kill_keeps_each_place_and_draws_no_noise_twice(tmp_path, entered):
    with closing(Database(tmp_path)) as database:
        statistics, stack = Statistics(database, SHAPE, 4, HORIZON, ""), ExitStack()
        numbers = [stack.enter_context(statistics.arrival(False)) for _ in range(3)]
        for i in (0, 2):
            statistics.count_request(numbers[i], LEFT)
        statistics.update()
        shown = statistics.published
        statistics = Statistics(database, SHAPE, 4, HORIZON, "")
        assert statistics.published == shown and shown["requests"] == 1
        statistics.update()
    assert np.array(entered).tolist() == [[100, 0], [0, 0], [100, 0]]


def test_a_batch_keeps_its_place_until_it_ends(own_server, tiny_copy):
    edit_json(tiny_copy / "config.json", max_position_embeddings=200_000)
    server = own_server(tiny_copy).start("--privacy-horizon", 64, "--privacy-epsilon", 1000)

    def published():
        return server.call("GET", "/v1/statistics").json

    server.add_tenant("hasty", requests_per_minute=1)
    assert [server.complete("hasty", temperature=9).status for _ in range(2)] == [400, 429]
    assert server.complete().status == 200
    endless = completion("endless", max_tokens=199_000, ignore_eos=True)
    batch = server.submit([endless, *(completion(f"r{i}") for i in range(19))])
    until(lambda: server.batch(batch)["request_counts"]["completed"] == 19)
    assert server.complete().status == 200
    until(lambda: published()["requests"] == 3)
    server.client().batches.cancel(batch.id)
    until(lambda: published()["requests"] == 24)
    # Two requests, of two layers with three experts each. The cancelled batch adds nothing.
    assert np.sum(published()["load"]["value"]) == pytest.approx(12, abs=4)
