"""Plans and tunings, for people."""

from collections.abc import Iterator

from isobatch.errors import gigabytes, plural
from isobatch.jobs.tuned import flags_of
from isobatch.planning.capacity.server_plan import Limit, Ours, ServerPlan
from isobatch.planning.job.estimate import JobPlan
from isobatch.planning.tuning.tuner import Tuning

UNITS = (("years", 365.25 * 86400), ("days", 86400), ("hours", 3600), ("minutes", 60))


def job_lines(plan: JobPlan) -> Iterator[str]:
    workers = f" on each of {plan.workers:,} workers" * (plan.workers > 1)
    yield f"{plan.model} in {plan.precision}, with {plural(plan.threads, 'thread')}{workers}"
    yield f"Time     {_span(plan.seconds)}, and {_span(plan.load_seconds)} to load"
    if plan.workers > 1:
        engines, driver = _span(plan.engine_seconds), _span(plan.driver_seconds)
        yield f"         The engines work {engines} in all, and the driver {driver}"
    disk = f"about {gigabytes(plan.output_bytes)}" if plan.output_bytes >= 1e6 else "under 1 MB"
    yield f"Memory   {gigabytes(plan.memory_bytes)}, and {disk} on disk"
    yield f"Rows     {plan.rows:,}" + f", of which {plan.failed:,} would fail" * bool(plan.failed)
    yield (
        f"Tokens   {plan.prompt_tokens:,} in prompts, of which {plan.computed_prompt_tokens:,} are computed, "
        f"and {plan.completion_tokens:,} in answers"
    )
    yield from _assumed(plan.assumptions)


def server_lines(plan: ServerPlan) -> Iterator[str]:
    yield f"{plan.model} in {plan.precision}, at {plan.rate:.3g} requests a second"
    means = f"{plan.mean_prompt:,.0f} prompt and {plan.mean_answer:,.0f} answer tokens"
    yield f"{plural(plan.requests, 'request')}, with a mean of {means}"
    yield from ("", _row("One at a time (M/G/1)", "limit", "load", "wait s", "clipped", "kept"))
    yield _limit("no limit", plan.unlimited)
    yield _limit("best limit", plan.best_limit) if plan.best_limit else "  No limit lets it keep up."
    yield from ("", _row("One server", "wait s", "simulated", "+-", "total s", "simulated"))
    for each in plan.policies:
        figures = each.wait, each.simulated_wait, each.standard_error, each.total, each.simulated_total
        cells = ["cannot keep up"] if each.simulated_wait is None else map(_seconds, figures)
        yield _row(f"  {each.name}", *cells)
    yield from ("", _row("isobatch", "replicas", "load", "wait s", "1st token", "total s", "P95 s"))
    yield _ours("to keep up", plan.ours)
    if plan.for_latency:
        yield _ours(f"for a P95 of {plan.latency:g} s", plan.for_latency)
    elif plan.latency:
        yield f"  No number of replicas gives a P95 of {plan.latency:g} s. Try a limit with --answer-tokens."
    yield f"  One replica can take {plan.capacity:.3g} requests a second."
    if plan.best_limit and plan.best_limit.clipped:
        yield f"  To set the limit: isobatch tenants limit NAME --answer-tokens {plan.best_limit.tokens}"
    yield from _assumed(plan.assumptions)


def tuning_lines(found: Tuning) -> Iterator[str]:
    yield (
        f"{plural(len(found.trials), 'trial')} in {plural(found.batches, 'batch')}, "
        f"among {found.choices} settings, on {plural(found.sample_rows, 'row')}"
    )
    if found.candidate:
        speeds = ", ".join(f"{speed:.2f}x" for speed in found.fresh_speeds)
        yield f"The best was {flags_of(found.candidate)}. In fresh timings beside the defaults: {speeds}"
    yield f"That is {found.speed_up:.2f}x as fast." if found.settings else "The defaults stay."
    yield f"`isobatch run` will use this profile: {found.profile}"


def _assumed(assumptions: list[str]) -> Iterator[str]:
    yield from ("", "This assumes:", *(f"- {each}" for each in assumptions))


def _limit(name: str, limit: Limit) -> str:
    shares = f"{limit.clipped:.1%}", f"{limit.kept:.1%}"
    return _row(f"  {name}", f"{limit.tokens:,}", f"{limit.load:.0%}", _seconds(limit.wait), *shares)


def _ours(name: str, ours: Ours) -> str:
    figures = ours.wait, ours.first_token, ours.total, ours.total_p95
    return _row(f"  {name}", f"{ours.replicas:,}", f"{ours.load:.0%}", *map(_seconds, figures))


def _seconds(value: float | None) -> str:
    return "-" if value is None else f"{value:,.2f}" if value >= 0.1 else f"{value:.2g}"


def _span(seconds: float) -> str:
    name, size = next((unit for unit in UNITS if seconds >= 2 * unit[1]), ("s", 1))
    return f"{seconds / size:,.1f} {name}"


def _row(name: str, *cells: str) -> str:
    return f"{name:24}{''.join(f' {cell:>10}' for cell in cells)}"
