"""The timing audit's report, for people."""

from collections.abc import Iterator

from isobatch.audit.timing.architecture import ArchitectureReport
from isobatch.audit.timing.prefix import PrefixReport
from isobatch.audit.timing.report import SpeculationReport, TimingReport


def lines_of(report: TimingReport) -> Iterator[str]:
    yield from _prefix(report.prefix) if report.prefix else ()
    yield from _architecture(report.architecture) if report.architecture else ()
    yield from _speculation(report.speculation) if report.speculation else ()
    yield f"Verdict: {report.verdict}"


def _prefix(part: PrefixReport) -> Iterator[str]:
    size = f"{part.prompt_tokens} tokens, {part.own_tenant.trials} timings in each arm"
    yield f"Cached prefixes: {part.verdict} ({size})"
    for name, probe in (
        ("another tenant's prompt", part.other_tenant),
        ("control: one's own prompt", part.own_tenant),
        ("control: a shared cache", part.shared_cache),
    ):
        gap = f"gap {1000 * probe.gap_seconds:.2f} ms ({1000 * probe.detectable_gap_seconds:.2f} would show)"
        yield _row(name, probe.flagged, f"p {probe.p:.1g}, AUC {probe.auc:.2f}, {gap}")


def _architecture(part: ArchitectureReport) -> Iterator[str]:
    yield f"Architecture: {part.verdict} ({part.candidates} candidates, so chance is {part.chance:.0%})"
    for name, each in (("unpaced", part.unpaced), ("paced", part.paced)):
        if each:
            took = f"a request takes {each.seconds:.3f} s"
            yield f"  {name}: in the top 10 in {each.top_10_share:.0%} of trials, and {took}"
            yield f"    ranks: {' '.join(str(r.rank) for r in each.rankings)}"
            yield f"    candidates within noise: {' '.join(str(r.within_noise) for r in each.rankings)}"
    if part.paced:
        yield f"  Tokens that overran their slots, and so told something: {part.paced.overruns}"
    else:
        yield "  Only --pace hides the architecture, so without it this part does not affect the verdict."


def _speculation(part: SpeculationReport) -> Iterator[str]:
    yield f"Speculation: {part.verdict}"
    for name, found in (
        ("this server", part.server),
        ("control: with drafts", part.drafting),
        ("control: those paced", part.drafting_paced),
        (f"simulated, window {part.simulated_window}", part.simulated),
        ("simulated, without", part.simulated_without),
        ("simulated, paced", part.simulated_paced),
    ):
        window = ", window {} to {}".format(*found.window) if found.window else ""
        yield _row(
            name, found.detected, f"speed-up {found.speed_up:.2f}, bursts {found.burst_share:.0%}{window}"
        )


def _row(name: str, shows: bool, details: str) -> str:
    return f"  {name:26} {'shows' if shows else 'does not show':14} {details}"
