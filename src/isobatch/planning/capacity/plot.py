"""A server's plan as a picture."""

import math
from pathlib import Path

from matplotlib.figure import Figure

from isobatch.durable import replacing
from isobatch.errors import IsobatchError, os_errors
from isobatch.planning.capacity.server_plan import ServerPlan


def draw(plan: ServerPlan, path: Path) -> None:
    figure = Figure((11, 4.2), layout="constrained")
    figure.suptitle(f"{plan.model} at {plan.rate:.3g} requests a second", parse_math=False)
    waits, policies = figure.subplots(1, 2)
    tokens = [limit.tokens for limit in plan.limits]
    waits.plot(tokens, [math.nan if limit.wait is None else limit.wait for limit in plan.limits])
    waits.set(title="One request at a time", xlabel="Limit on an answer's tokens")
    waits.set_ylabel("Mean wait, s", color="C0")
    clipped = waits.twinx()
    clipped.plot(tokens, [100 * limit.clipped for limit in plan.limits], "C1--")
    clipped.set_ylabel("Answers clipped, %", color="C1")
    if plan.best_limit:
        waits.axvline(plan.best_limit.tokens, color="grey", label=f"best: {plan.best_limit.tokens:,}")
        waits.legend(loc="upper right")
        waits.set_ylim(0, 5 * (plan.best_limit.wait or 1))  # It rises without bound as the load nears 1.
    else:
        waits.text(0.5, 0.5, "It cannot keep up under any limit.", ha="center", transform=waits.transAxes)

    names = [each.name + "\n(cannot keep up)" * (each.simulated_total is None) for each in plan.policies]
    names.append("isobatch" + f"\n({plan.ours.replicas:,} replicas)" * (plan.ours.replicas > 1))
    waited = [*(each.simulated_wait or 0 for each in plan.policies), plan.ours.wait]
    totals = [*(each.simulated_total or 0 for each in plan.policies), plan.ours.total]
    policies.barh(names, totals, color="C2", label="in all, simulated")
    policies.barh(names, waited, color="C0", label="waiting, simulated")
    policies.plot(
        [each.total or math.nan for each in plan.policies], names[:-1], "k|", ms=20, label="by formula"
    )
    policies.set(title="Ways of batching", xlabel="A request's mean seconds")
    policies.invert_yaxis()
    policies.legend()
    with os_errors(f"Cannot write {path}", IsobatchError), replacing(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower())
