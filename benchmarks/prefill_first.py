"""`isobatch`, with the scheduling that Sarathi-Serve is measured against: prompts first, and decodes wait."""

from isobatch.cli import main
from isobatch.engine import engine
from isobatch.engine.plan import Plan
from isobatch.engine.scheduler import Scheduler


class PrefillFirst(Scheduler):
    def schedule(self) -> Plan:
        plan, self.target = Plan(self.step_tokens), None
        self._prepare()
        self._share(plan, background=False, may_admit=True)
        return plan if plan.chunks else super().schedule()


if __name__ == "__main__":
    engine.Scheduler = PrefillFirst
    main()
