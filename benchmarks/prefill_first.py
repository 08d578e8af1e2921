"""`isobatch`, with the scheduling that Sarathi-Serve is measured against: prompts first, and decodes wait."""

from isobatch.cli import main
from isobatch.engine import engine
from isobatch.engine.plan import Plan
from isobatch.engine.scheduler.scheduler import Scheduler


class PrefillFirst(Scheduler):
    def schedule(self) -> Plan:
        self.target = None
        self._prepare()
        plan = Plan(self.step_tokens, self._steps)
        for sequence in self.running:
            if sequence.gap == 1:
                sequence.turn = plan.number  # So that it is passed over.
        self._share(plan, background=False, blocked=[])
        return plan if plan.chunks else super().schedule()


if __name__ == "__main__":
    engine.Scheduler = PrefillFirst
    main()
