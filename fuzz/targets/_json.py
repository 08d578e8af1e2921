"""Changes that leave JSON well formed, which changing bytes seldom does."""

import json
from collections.abc import Iterator
from random import Random
from typing import Any

ODD = [
    *"null true false 0 -1 1 0.5 -0.0 1e30 1e308 1e999 1e-999 1e9999999999999999999 NaN Infinity".split(),  # noqa: SIM905
    *(str(sign * 2**bits) for sign in (1, -1) for bits in (31, 32, 53, 63, 64, 1100)),
    *('""', '" "', '"\\ud800"', '"\\u0000"', '"\\n"', '"a - at `$"', '"-1"', "9" * 4400),
    *("[]", "{}", "[[]]", "[{}]", "[null]", '{"":{}}', '[1,"a"]', "[0,1e30]"),
    *("[" * depth + "]" * depth for depth in (60, 400, 990)),
]
HOLE = "\U0010fffd"


def mutate_line(data: bytes, draw: Random) -> bytes | None:
    """Repeats or drops a line, or replaces, wraps, moves or drops one of its values."""
    lines = data.split(b"\n")
    at = draw.randrange(len(lines))
    if draw.random() < 0.1:
        lines[at : at + 1] = draw.choice([[], [lines[at], draw.choice(lines)]])
        return b"\n".join(lines)
    try:
        root = [json.loads(lines[at])]
        places = list(_places(root))
        (holder, key), (other, name) = draw.choice(places), draw.choice(places)
        copied = json.dumps(other[name])
        text = draw.choice([*draw.choices(ODD, k=4), copied, copied, json.dumps([holder[key]]), None])
        if text is None:
            del holder[key]
        else:
            holder[str(name) if isinstance(holder, dict) and draw.random() < 0.2 else key] = HOLE
        whole = json.dumps(root, separators=(",", ":"))[1:-1]
        lines[at] = whole.replace(json.dumps(HOLE), text or "").encode()
    except (ValueError, RecursionError):
        return None
    return b"\n".join(lines)


def _places(value: Any) -> Iterator[tuple[Any, Any]]:
    for key in range(len(value)) if isinstance(value, list) else value if isinstance(value, dict) else ():
        yield value, key
        yield from _places(value[key])
