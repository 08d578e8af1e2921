"""A scheduler with a runner that stores token ids where keys would go."""

from isobatch.engine.request import Request
from isobatch.engine.scheduler import Scheduler
from isobatch.engine.sequence import Sequence
from isobatch.step import PAGE_TOKENS


class Simulation:
    def __init__(self, pages=1000, step_tokens=1000, max_running=1000, target=None):
        self.scheduler = Scheduler(pages, step_tokens, max_running, target)
        self.memory = {}
        self.computed = 0

    def add(self, name, prompt, max_tokens=1, tenant="", planned=False, background=False):
        sequence = Sequence(
            Request(name, list(prompt), max_tokens, tenant=tenant, planned=planned, background=background),
            list(prompt),
        )
        self.scheduler.add(sequence)
        return sequence

    def step(self, apply_copies=True):
        """Checks that every sequence would read exactly its own prefix. Returns each one's share."""
        plan = self.scheduler.schedule()
        step = plan.step()
        assert 0 < len(step.tokens) <= self.scheduler.step_tokens
        slots = []
        chunks = [chunk for chunk in plan.chunks if chunk[1]]
        for i, (sequence, count) in enumerate(chunks):
            table = step.pages[step.page_starts[i] : step.page_starts[i + 1]].tolist()
            slots.append(
                [(table[at // PAGE_TOKENS], at % PAGE_TOKENS) for at in range(sequence.computed + count)]
            )
            for at in step.positions[step.starts[i] : step.starts[i + 1]]:
                self.memory[slots[i][at]] = (sequence.request.tenant, sequence.tokens[: at + 1])
        for source, target, tokens in step.copies.tolist() if apply_copies else []:
            self.memory |= {(target, slot): self.memory[source, slot] for slot in range(tokens)}
        for (sequence, _), places in zip(chunks, slots, strict=True):
            for at, place in enumerate(places):
                assert self.memory.get(place) == (sequence.request.tenant, sequence.tokens[: at + 1])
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
        self.scheduler.check()
        return {sequence.request.id: count for sequence, count in plan.chunks}

    def drain(self):
        while self.scheduler.running or any(self.scheduler.waiting):
            self.step()
        assert self.scheduler.pool.available == self.scheduler.pool.total
