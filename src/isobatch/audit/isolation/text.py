"""The report of an audit of causality or of neighbours, for people."""

from collections.abc import Iterator

from isobatch.audit.isolation.comparison import Finding
from isobatch.audit.isolation.report import Report
from isobatch.errors import plural


def lines_of(report: Report) -> Iterator[str]:
    cause = "a later token" if report.audit == "causal" else "another request"
    size = f"{plural(report.layers, 'layer')}, {plural(report.trials, 'trial')} of {report.tokens} tokens"
    yield f"{report.model} in {report.engine}, {report.precision}: {size}"
    for finding in report.findings:
        if finding.kind == "leak":
            sizes = ", ".join(f"{difference:.1e}" for difference in finding.differences)
            yield f"  Leak in {_place(finding, report)}: {cause} changes a row by {sizes} of its size"
    if broken := [finding for finding in report.findings if finding.kind == "not_finite"]:
        yield f"  Results are not finite, from {_place(broken[0], report)} on"
    if rounded := [finding for finding in report.findings if finding.kind == "rounding"]:
        most = max(finding.differences[0] for finding in rounded)
        where = f"in {plural(len(rounded), 'place')}, from {_place(rounded[0], report)} on"
        yield f"  Rounding depends on {cause} {where}, by up to {most:.1e}"
    if not report.findings:
        yield f"  No bit of any layer depends on {cause}"
    if not report.input_matters:
        yield "  No layer responded to the changed tokens, so the test shows nothing"
    if report.controls:
        located = sum(control.located for control in report.controls)
        yield f"  Planted faults located: {located} of {len(report.controls)}"
    for control in report.controls:
        if not control.located:
            yield f"    Missed in layer {control.layer}: {control.fault}"
    for name, edge in report.edges_not_reached.items():
        yield f"  The prompts are within the {name} of {edge:,}. A larger --tokens would test its edge."
    yield f"Verdict: {report.verdict}"


def _place(finding: Finding, report: Report) -> str:
    return {-1: "the embedding", report.layers: "the output head"}.get(
        finding.layer, f"layer {finding.layer}"
    )
