"""What a table job settles when it begins, beyond its options: how labels are named and may be spelt."""

import re
from collections import Counter
from collections.abc import Sequence

import msgspec

from isobatch.protocol.labels import Labels

INSTRUCTION = "Answer with exactly one of: {}.\n\n"
OPENINGS = (" ", "**", '"')


class Wording(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The manifest keeps it, so that a job goes on with the question that it began with."""

    spellings: tuple[tuple[str, ...], ...] = ()
    """For each label, the ways in which the model may write it. The first is always scored."""
    openings: tuple[str, ...] = ()
    listed: str = ""
    """The labels, as a prompt of ours names them."""
    instruction: str = ""
    """Put before the user's prompt."""
    reserves_answer: bool = True
    """Whether --truncate also cuts a row that fits, but leaves too little room for its answer."""
    reports: tuple[str, ...] = ("label_mass", "truncated")
    """The columns that a result has where they apply."""

    def labels(self, names: tuple[str, ...]) -> Labels | None:
        return Labels(names, self.spellings, self.openings) if names else None


def wording_for(labels: Sequence[str], said: str) -> Wording:
    """`said` is what every row's prompt says. A label's case counts only where it tells two apart."""
    if not labels:
        return Wording()
    taken, spellings, names, mentioned = Counter(map(str.casefold, labels)), [], [], []
    for label in labels:
        distinct = taken[label.casefold()] == 1
        found = _mentions(label, said, distinct)
        spaced = [label.replace("_", " ")] * (label.replace("_", " ").casefold() not in taken)
        cases = [case(each) for each in (label, *spaced) for case in _CASES] if distinct else []
        spellings.append(tuple(dict.fromkeys([*cases, *found, label])))
        names.append(label.capitalize() if distinct else label)
        mentioned += found[:1]
    # Unless all are there, a label's word is in the prompt by chance, as "a" or "no" may be.
    named = len(mentioned) == len(labels)
    listed = ", ".join(f'"{name}"' if "," in name else name for name in (mentioned if named else names))
    instruction = "" if named else INSTRUCTION.format(listed)
    return Wording(spellings=tuple(spellings), openings=OPENINGS, listed=listed, instruction=instruction)


def wording_of_format_1(labels: Sequence[str]) -> Wording:
    spellings = tuple((label,) for label in labels)
    return Wording(spellings=spellings, listed=", ".join(labels), reserves_answer=False, reports=())


# An answer most often starts with a capital.
_CASES = (str.capitalize, str.lower, str.title, str.upper)


def _mentions(label: str, text: str, any_case: bool) -> list[str]:
    """As a whole word, in scripts that put spaces between words."""
    before, after = (end.isdigit() or end.lower() != end.upper() for end in (label[0], label[-1]))
    pattern = r"(?<![^\W\u2e80-\uffff])" * before + re.escape(label) + r"(?![^\W\u2e80-\uffff])" * after
    return re.findall(pattern, text, re.IGNORECASE if any_case else 0)
