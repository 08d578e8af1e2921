"""A scheduler with a runner that stores token ids where keys would go."""

from collections import Counter

from isobatch.engine.request import Request
from isobatch.engine.scheduler.scheduler import Scheduler
from isobatch.engine.sequence import Sequence
from isobatch.step import PAGE_TOKENS, Capacity, SharingKey


class Simulation:
    def __init__(self, pages=1000, step_tokens=1000, max_running=1000, target=None, **more):
        self.scheduler = Scheduler(Capacity(pages, **more), step_tokens, max_running, target)
        self.memory, self.window_pages, self.slots = {}, {}, {}
        self.computed = 0

    def add(self, name, prompt, max_tokens=1, tenant="", planned=False, background=False):
        sequence = Sequence(
            Request(
                name, list(prompt), max_tokens, key=SharingKey(tenant), planned=planned, background=background
            ),
            list(prompt),
        )
        self.scheduler.add(sequence)
        return sequence

    def step(self, apply_copies=True):
        """Checks that every sequence would read exactly its own prefix. Returns each one's share."""
        plan = self.scheduler.schedule()
        step = plan.step()
        assert 0 < len(step.tokens) <= self.scheduler.step_tokens
        chunks, capacity = [chunk for chunk in plan.chunks if chunk[1]], self.scheduler.cache.capacity
        check_pages(self.memory, step, chunks, 1 << 30, apply_copies)
        if capacity.window_pages:
            check_pages(self.window_pages, step.windowed(), chunks, capacity.window, apply_copies)
        if capacity.slots:
            check_slots(self.slots, step, chunks)
        outputs = plan.outputs()
        assert step.positions[step.outputs].tolist() == [at for _, at in outputs]
        rows = [sequence for sequence, count in chunks for _ in range(count)]
        assert [rows[row].tokens for row in step.outputs] == [sequence.tokens for sequence, _ in outputs]
        self.scheduler.update(plan)
        self.computed += len(step.tokens)
        for sequence, at in outputs:
            assert at == len(sequence.tokens) - 1
            sequence.tokens.append(sum(sequence.tokens) % 2)
            if sequence.generated == sequence.request.max_tokens:
                self.scheduler.remove(sequence)
        check_pools(self.scheduler)
        return {sequence.request.id: count for sequence, count in plan.chunks}

    def drain(self):
        while self.scheduler.running or any(self.scheduler.waiting):
            self.step()
        assert self.scheduler.pool.available == self.scheduler.pool.total


def check_pages(memory, step, chunks, window, apply_copies):
    read = []
    for i, (sequence, count) in enumerate(chunks):
        table = step.pages[step.page_starts[i] : step.page_starts[i + 1]].tolist()
        assert step.positions[step.starts[i]] == sequence.computed
        for at in range(max(sequence.computed - window + 1, 0), sequence.computed + count):
            place = table[at // PAGE_TOKENS], at % PAGE_TOKENS
            read.append((place, content := (sequence.request.tenant, sequence.tokens[: at + 1])))
            if at >= sequence.computed:
                memory[place] = content
    for source, target, tokens in step.copies.tolist() if apply_copies else []:
        memory |= {(target, slot): memory[source, slot] for slot in range(tokens)}
    assert all(memory.get(place) == content for place, content in read)


def check_slots(memory, step, chunks):
    """A state is the tokens that it has taken in."""
    owners, row = [sequence for sequence, count in chunks for _ in range(count)], 0
    for count, source, target in step.runs.tolist():
        owner, at = owners[row], step.positions[row]
        assert count and owners[row + count - 1] is owner
        assert memory[source] == (owner.request.tenant, owner.tokens[:at]) if source >= 0 else at == 0
        memory[target] = owner.request.tenant, owner.tokens[: at + count]
        row += count
    assert row == len(owners)


def check_pools(scheduler):
    """Every unit is held by the running sequences that list it, or else is available once."""
    cache = scheduler.cache
    for kind, name in ((cache.pages, "pages"), (cache.windows, "window_pages"), (cache.slots, "slots")):
        if pool := getattr(kind, "pool", kind):
            users = Counter({unit: count for unit, count in enumerate(pool._users) if count})
            assert users == Counter(unit for each in scheduler.running for unit in getattr(each, name))
            idle = [unit for holding in pool._holdings.values() for unit in holding.idle]
            assert sorted([*users, *pool._free, *pool._spent, *pool._untouched, *idle]) == [
                *range(pool.total)
            ]
            used = Counter(pool._owners[unit] for unit in users)
            assert all(holding.used == used[holding] for holding in pool._holdings.values())
            assert pool.available == pool.total - len(users)
