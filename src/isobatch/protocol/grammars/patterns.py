"""Regular expressions in JSON Schemas: those that stand for formats, and taking lookaheads apart."""

import re
from collections.abc import Iterator

_HEX, _BYTE = "[0-9a-f]", "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_LABEL, _ATOM = "[A-Za-z0-9]([A-Za-z0-9-]*[A-Za-z0-9])?", "[A-Za-z0-9_'+-]+"
_IPV4 = rf"{_BYTE}(\.{_BYTE}){{3}}"
_BASE64 = "^([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$"
_UUID = f"^{_HEX}{{8}}-{_HEX}{{4}}-%s{_HEX}{{3}}-[89ab]{_HEX}{{3}}-{_HEX}{{12}}$"
FORMAT_PATTERNS = {
    "base64": _BASE64,
    "byte": _BASE64,
    "email": rf"^{_ATOM}(\.{_ATOM})*@{_LABEL}(\.{_LABEL})+$",
    "ipvanyaddress": f"^({_IPV4}|{_HEX}{{1,4}}(:{_HEX}{{1,4}}){{7}})$",
    "uuid": _UUID % "[1-8]",
    **{f"uuid{version}": _UUID % version for version in range(1, 9)},
}
# llguidance allows the year 0, 29 February in any year and a 61st second, which few parsers take.
_FOURS = "(0[48]|[2468][048]|[13579][26])"
_YEAR = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_DATE = f"({_YEAR}-((0[13-9]|1.)-..|02-([01].|2[0-8]))|([0-9]{{2}}{_FOURS}|{_FOURS}00)-02-29)"
REAL_TIMES = {"date": f"^{_DATE}", "time": "^..:..:[0-5]", "date-time": f"^{_DATE}T..:..:[0-5]"}

# An escape, a class, the opening of a group, or any other character.
_PIECE = re.compile(r"\\.|\[\^?(?:\\.|[^\]\\])*+\]|\(\?<?[=!]|.", re.DOTALL)


def lookaheads_of(pattern: str) -> tuple[list[str], list[str]] | None:
    """Expressions that a whole string must match, and must not. None if the pattern has no lookaround.

    Both lists are empty if it has any but lookaheads at its start.
    """
    pieces = _PIECE.findall(pattern)
    if not any(map(_looks, pieces)):
        return None
    found: dict[str, list[list[str]]] = {"(?=": [], "(?!": []}
    rest = pieces[pieces[0] == "^" :]
    while rest and rest[0] in found:
        end = next((i for i, depth in enumerate(_depths(rest)) if not depth), 0)
        found[rest[0]].append(rest[1:end])
        rest = rest[end + 1 :] if end else ["(?<="]  # It is never closed.
    wanted, barred = [*found["(?="], rest], found["(?!"]
    if len(_alternatives(rest)) > 1 or any(_looks(piece) for each in wanted + barred for piece in each):
        return [], []
    return list(map(_whole, wanted)), list(map(_whole, barred))


def _looks(piece: str) -> bool:
    return piece.startswith("(?")


def _depths(pieces: list[str]) -> Iterator[int]:
    """How many groups are open after each piece."""
    depth = 0
    for piece in pieces:
        depth += piece.startswith("(") - (piece == ")")
        yield depth


def _alternatives(pieces: list[str]) -> list[list[str]]:
    found: list[list[str]] = [[]]
    for piece, depth in zip(pieces, _depths(pieces), strict=True):
        if piece == "|" and not depth:
            found.append([])
        else:
            found[-1].append(piece)
    return found


def _whole(pieces: list[str]) -> str:
    """For all of a string, where the pieces match its start."""
    options = (each[each[:1] == ["^"] :] for each in _alternatives(pieces))
    return "|".join(
        "".join(each[:-1] if each[-1:] == ["$"] else [*each, "(?s:.*)"]) or "()" for each in options
    )
