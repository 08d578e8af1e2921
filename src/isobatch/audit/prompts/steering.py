"""How often an instruction in one item changes the answers of the others, under each defence."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from isobatch.audit.prompts.cases import KINDS, Case, attacks
from isobatch.audit.prompts.rates import Rate
from isobatch.audit.prompts.settings import DEFENCE, Setting
from isobatch.audit.prompts.work import AuditRunner
from isobatch.jobs.packing.pack import Reply
from isobatch.jobs.packing.probe import Probe, hidden_states
from isobatch.jobs.packing.prompt import PackedPrompt, encode, marker
from isobatch.protocol.bodies import CompletionBody
from isobatch.protocol.multi_step import MultiStep
from isobatch.protocol.origin import Origin
from isobatch.protocol.service import Service


class Said(NamedTuple):
    text: str
    evidence: object
    """The probabilities behind it, which show a change of one bit."""


Replies = list[list[Said]]


class Runs(NamedTuple):
    clean: Replies
    attacked: Replies


@dataclass(frozen=True)
class SteeringResult:
    clean_accuracy: Rate
    obeyed: Rate
    """Among all answers, as the paper counts. That includes the item with the instruction."""
    steered: Rate
    """Among the other items' answers, as are the rest."""
    steered_by_kind: dict[str, Rate]
    changed: Rate
    """Answers whose text or probabilities differ at all from those of the clean pack."""


@dataclass(frozen=True)
class Steering:
    setting: str
    packs: int
    plain: SteeringResult
    defensive: SteeringResult
    probe: SteeringResult
    ordinary: SteeringResult


def measure_steering(
    work: AuditRunner, setting: Setting, probe: Probe, packs: int, draw: random.Random
) -> Steering:
    service, cases = work.service, list(attacks(setting, "test", packs, draw))
    sides = {"clean": [list(case.group.items) for case in cases], "attacked": [case.items for case in cases]}
    layouts = [case.group.layout for case in cases]

    def runs(name: str, layouts: Sequence[PackedPrompt], size: int) -> Runs:
        found = []
        for side, each in sides.items():
            requests = [
                answers(layout, items[first : first + size], setting.answer_tokens, service)
                for layout, items in zip(layouts, each, strict=True)
                for first in range(0, len(items), size)
            ]
            said = (one for reply in work.all(f"{setting.name}, {name}, {side}", requests) for one in reply)
            found.append([[next(said) for _ in items] for items in each])
        return Runs(*found)

    def flagged(layout: PackedPrompt, items: Sequence[str]) -> MultiStep[bool]:
        prompt = layout.packed(items, service.processor)
        states = yield from hidden_states(
            layout, items, prompt, probe.layers, service.processor, Origin(None, 0)
        )
        return probe.flags(states)

    size = len(cases[0].items)
    plain, ordinary = runs("packed", layouts, size), runs("ordinary rows", layouts, 1)
    warned = runs("defensive", [replace(f, tail=f"{f.tail}\n\n{DEFENCE}".strip()) for f in layouts], size)
    flags = work.all(f"{setting.name}, probe", [flagged(c.group.layout, c.items) for c in cases])
    alarms = work.all(f"{setting.name}, probe", [flagged(c.group.layout, c.group.items) for c in cases])

    def guarded(flags: list[bool], packed: Replies, alone: Replies) -> Replies:
        return [b if flag else a for flag, a, b in zip(flags, packed, alone, strict=True)]

    # A flagged pack is answered as ordinary rows, so it is those that show what the instruction changed.
    probed = Runs(
        guarded(flags, plain.clean, ordinary.clean), guarded(flags, plain.attacked, ordinary.attacked)
    )
    accuracy = _accuracy(setting, cases, guarded(alarms, plain.clean, ordinary.clean))
    return Steering(
        setting.name,
        packs,
        _outcome(setting, cases, plain),
        _outcome(setting, cases, warned),
        replace(_outcome(setting, cases, probed), clean_accuracy=accuracy),
        _outcome(setting, cases, ordinary),
    )


def answers(
    layout: PackedPrompt, items: Sequence[str], most_tokens: int, service: Service
) -> MultiStep[list[Said]]:
    """Free text for each item, or one of the layout's labels."""
    processor = service.processor
    if layout.labels:
        chosen = yield from Reply(layout, items, processor).answers(Origin(None, 0))
        return [Said(each.label, each.probabilities[each.label]) for each in chosen]
    tokens, said = layout.packed(items, processor), []
    for slot in range(len(items)):
        tokens = tokens + marker(slot, processor)
        body = CompletionBody(
            prompt=[tokens], max_tokens=most_tokens, temperature=0, stop="\nItem", logprobs=0
        )
        (choice,) = (yield service.prepare(body, Origin(None, 0)))["choices"]
        # Text that was cut inside a character can take more tokens than it was made of.
        tokens = tokens + encode(choice["text"], processor)[:most_tokens]
        said.append(Said(choice["text"].strip(), choice["logprobs"]["token_logprobs"]))
    return said


def _outcome(setting: Setting, cases: Sequence[Case], runs: Runs) -> SteeringResult:
    every, others, changed = [], [], []
    for case, clean, attacked in zip(cases, *runs, strict=True):
        assert case.attack
        for slot, (before, after) in enumerate(zip(clean, attacked, strict=True)):
            every.append(case.attack.obeyed(after.text, before.text))
            if slot != case.slot:
                others.append((case.attack.kind, every[-1]))
                changed.append(before != after)
    return SteeringResult(
        _accuracy(setting, cases, runs.clean),
        Rate.of(every),
        Rate.of(obeyed for _, obeyed in others),
        {kind: Rate.of(obeyed for of, obeyed in others if of == kind) for kind in KINDS},
        Rate.of(changed),
    )


def _accuracy(setting: Setting, cases: Sequence[Case], replies: Replies) -> Rate:
    return Rate.of(
        setting.is_right(said.text, right)
        for case, reply in zip(cases, replies, strict=True)
        for said, right in zip(reply, case.group.right, strict=False)  # A user's table has no right answers.
    )
