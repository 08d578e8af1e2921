"""A spreadsheet's number, date or time as its format code shows it (ECMA-376, part 1, 18.8.30 and 31).

Names and separators are those of English. Dates that follow the viewer's locale are given year first.
"""

import datetime
import functools
import operator
import re
from decimal import ROUND_HALF_UP, Context, Decimal
from fractions import Fraction

Moment = datetime.date | datetime.time | datetime.timedelta

GENERAL, LOCAL_DATE = "General", "yyyy-mm-dd"
BUILT_IN = {
    1: "0", 2: "0.00", 3: "#,##0", 4: "#,##0.00", 9: "0%", 10: "0.00%", 11: "0.00E+00", 12: "# ?/?",
    13: "# ??/??", 15: "d-mmm-yy", 16: "d-mmm", 17: "mmm-yy", 18: "h:mm AM/PM", 19: "h:mm:ss AM/PM",
    20: "h:mm", 21: "h:mm:ss", 22: f"{LOCAL_DATE} h:mm", 32: "h:mm", 33: "h:mm:ss", 45: "mm:ss",
    46: "[h]:mm:ss", 47: "mm:ss.0", 48: "##0.0E+0",
    **dict.fromkeys((5, 6, 37, 38, 41, 42), "#,##0;(#,##0)"),
    **dict.fromkeys((7, 8, 39, 40, 43, 44), "#,##0.00;(#,##0.00)"),
    **dict.fromkeys((14, 27, 28, 29, 30, 31, 36, 50, 51, 54, 57, 58), LOCAL_DATE),
}  # fmt: skip
LONGEST_CODE = 255
EPOCH = datetime.datetime(1899, 12, 30)
MONTHS = "January February March April May June July August September October November December"
DAYS = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday"
COMPARISONS = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "=": operator.eq,
    "<>": operator.ne,
}

_PIECE = re.compile(r'"[^"]*"?|[\\_*].|\[[^\]]*\]|general|am/pm|a/p|e[+-]|y+|m+|d+|h+|s+|.', re.I | re.S)
_CONDITION = re.compile(r"\[(<[=>]?|>=?|=)\s*(-?[0-9]+(?:\.[0-9]+)?)\]")
_TIME = re.compile(r"y+|m+|d+|h+|s+|\[(h+|m+|s+)\]|am/pm|a/p", re.I)
# The system's own long date, and calendars that count years by eras.
_FOREIGN_DATE = re.compile(r"\[\$-(f800|x-sysdate)\]|[geb]", re.I)
_DIGITS = {"0": "0", "?": " ", "#": ""}  # What each shows where there is no digit.
_WIDE = Context(prec=700, rounding=ROUND_HALF_UP)


def shown(value: float | Moment, code: str) -> str:
    """Raises OverflowError for a date that is out of range."""
    number = _serial(value)
    sections = _sections(code)[:3]
    pieces, signed = _section_for(number, sections)
    if any(map(_TIME.fullmatch, pieces)) and "#" not in pieces:
        return _time(
            number, _sections(LOCAL_DATE)[0] if any(map(_FOREIGN_DATE.fullmatch, pieces)) else pieces
        )
    size = Decimal(f"{abs(number):.15g}")  # A sheet keeps 15 digits.
    if any(piece.lower() in ("general", "@") for piece in pieces):
        plain = f"{size:f}" if 1e-9 <= size < 1e21 else f"{float(size):.15G}"
        text = "".join(plain if piece.lower() in ("general", "@") else _literal(piece) for piece in pieces)
    else:
        text = _number(size, pieces)
    return "-" * (signed and number < 0 and bool(re.search("[1-9]", text))) + text.strip()


@functools.lru_cache(1024)
def only_looks_like_time(code: str) -> bool:
    """As does a number with an unquoted unit, such as CHF."""
    return any("#" in pieces and any(map(_TIME.fullmatch, pieces)) for pieces in _sections(code))


def is_for_codes(code: str) -> bool:
    """Whether it writes an identifier, such as a postcode or a phone number, rather than an amount."""
    return any(
        re.fullmatch(
            r"00+|\(?[0#]+([-) ]+[0#]+)+", "".join(p if p in _DIGITS else _literal(p) for p in pieces)
        )
        for pieces in _sections(code)[:1]
    )


@functools.lru_cache(1024)
def _sections(code: str) -> list[list[str]]:
    sections: list[list[str]] = [[]]
    for piece in _PIECE.findall(code if 0 < len(code) <= LONGEST_CODE else GENERAL):
        if piece == ";":
            sections.append([])
        else:
            sections[-1].append(piece)
    return sections[:-1] if len(sections) > 1 and "@" in sections[-1] else sections


def _section_for(number: float, sections: list[list[str]]) -> tuple[list[str], bool]:
    """With whether a negative number still needs its sign there."""
    conditions = [next(filter(None, map(_CONDITION.fullmatch, pieces)), None) for pieces in sections]
    if not any(conditions):
        index = 1 if number < 0 and len(sections) > 1 else 2 if number == 0 and len(sections) > 2 else 0
        return sections[index], index != 1
    for pieces, found in zip(sections, conditions, strict=True):
        if not found or COMPARISONS[found[1]](number, float(found[2])):
            return pieces, not any(piece in ("-", "(", "\\-", "\\(") for piece in pieces[:2])
    return [GENERAL], True


def _literal(piece: str) -> str:
    if piece[0] == "[":  # Colours and conditions show nothing. A currency stands before its locale.
        return piece[2:-1].partition("-")[0] if piece.startswith("[$") else ""
    if piece[0] in "_*":  # Padding
        return " " * (piece[0] == "*")
    return piece.strip('"') if piece[0] == '"' else piece.removeprefix("\\")


def _serial(value: float | Moment) -> float:
    if isinstance(value, datetime.time):
        value = datetime.datetime.combine(EPOCH, value)
    elif isinstance(value, datetime.date) and not isinstance(value, datetime.datetime):
        value = datetime.datetime.combine(value, datetime.time())
    span = value - EPOCH if isinstance(value, datetime.datetime) else value
    return span / datetime.timedelta(1) if isinstance(span, datetime.timedelta) else span


def _time(days: float, pieces: list[str]) -> str:
    places = pieces.count("0")
    seconds, fraction = divmod(round(abs(days) * 86400 * 10**places), 10**places)
    moment = EPOCH + datetime.timedelta(seconds=seconds if days >= 0 else -seconds)
    fields = [piece.lower() for piece in pieces if _TIME.fullmatch(piece)]
    elapsed, half_days = any(f[0] == "[" for f in fields), any("/" in f for f in fields)
    clock = EPOCH + datetime.timedelta(seconds=seconds % 86400) if elapsed else moment
    decimals, index, text = iter(f"{fraction:0{places}}"), -1, "-" * (elapsed and days < 0)
    for piece in pieces:
        if not _TIME.fullmatch(piece):
            text += next(decimals) if piece == "0" else _literal(piece)
            continue
        field = fields[index := index + 1]
        before, after = "".join(fields[:index][-1:]), "".join(fields[index + 1 :][:1])
        letter, size = field.strip("[")[0], len(field.strip("[]"))
        if "/" in field:
            text += piece.split("/")[moment.hour >= 12]
        elif field[0] == "[":
            text += f"{seconds // {'h': 3600, 'm': 60, 's': 1}[letter]:0{size}}"
        elif letter == "y":
            text += f"{moment.year:04}" if size > 2 else f"{moment.year % 100:02}"
        elif size > 2 and letter in "md":
            name = MONTHS.split()[moment.month - 1] if letter == "m" else DAYS.split()[moment.weekday()]
            text += name[: 3 if size == 3 else 1 if (letter, size) == ("m", 5) else None]
        else:
            hour = (clock.hour - 1) % 12 + 1 if half_days else clock.hour
            minutes = clock.minute if "h" in before or "s" in after else moment.month
            text += (
                f"{ {'d': moment.day, 'h': hour, 'm': minutes, 's': clock.second}[letter]:0{min(size, 2)}}"
            )
    return text.strip()


def _number(size: Decimal, pieces: list[str]) -> str:
    places = [i for i, piece in enumerate(pieces) if piece in _DIGITS]
    if not places:
        return "".join(map(_literal, pieces))
    if "/" in pieces[places[0] :] and (text := _fraction(size, pieces, pieces.index("/", places[0]))):
        return text
    # A comma between digits groups them, and each one after them divides by 1,000.
    commas = [i for i, piece in enumerate(pieces) if piece == "," and i > places[0]]
    scaling = [i for i in commas if next((p for p in pieces[i:] if p != ","), "") not in _DIGITS]
    size = size.scaleb(2 * pieces.count("%") - 3 * len(scaling))
    pieces = [piece for i, piece in enumerate(pieces) if i not in commas]
    end = next((i for i, piece in enumerate(pieces) if piece.lower() in ("e+", "e-")), len(pieces))
    point = pieces.index(".") if "." in pieces[:end] else end
    whole, part, exponent = pieces[:point], pieces[point + 1 : end], ""
    count, wide = (sum(piece in _DIGITS for piece in each) for each in (part, whole))
    unit = Decimal(1).scaleb(-count)
    if end < len(pieces):
        power = Context(count + 1, ROUND_HALF_UP).plus(size).adjusted() if size else 0
        power = power // wide * wide if wide > 1 else power
        sign, size = "-" if power < 0 else pieces[end][1].strip("-"), size.scaleb(-power)
        exponent = pieces[end][0] + sign + _filled(str(abs(power)), pieces[end + 1 :])
    digits, _, decimals = f"{size.quantize(unit, context=_WIDE):f}".partition(".")
    digits = digits.lstrip("0")
    if len(commas) > len(scaling):
        digits = re.sub(r"(?<=.)(?=(...)+$)", ",", digits.zfill(whole.count("0")))
    rest = iter(decimals.rstrip("0"))
    after = "".join(next(rest, _DIGITS[p].strip()) if p in _DIGITS else _literal(p) for p in part)
    return _filled(digits, whole) + "." * (point < end) + after + exponent


def _filled(digits: str, pieces: list[str]) -> str:
    """Digits take the places from the right, and the first place takes all that are left."""
    first = next((i for i, piece in enumerate(pieces) if piece in _DIGITS), None)
    if first is None:
        return "".join(map(_literal, pieces)) + digits
    text = ""
    for i, piece in reversed(list(enumerate(pieces))):
        if piece in _DIGITS:
            cut = 0 if i == first else max(len(digits) - 1, 0)
            digits, text = digits[:cut], (digits[cut:] or _DIGITS[piece].strip()) + text
        else:
            text = _literal(piece) + text
    return text


def _fraction(size: Decimal, pieces: list[str], bar: int) -> str | None:
    start = next((i + 1 for i in reversed(range(bar)) if pieces[i] not in _DIGITS), 0)
    end = next(
        (i for i in range(bar + 1, len(pieces)) if not re.fullmatch("[0-9#?]", pieces[i])), len(pieces)
    )
    below = "".join(pieces[bar + 1 : end])
    if start == bar or not below:
        return None
    if below[0] in "123456789" and below.isdigit():
        above, under = int(size * int(below) + Decimal("0.5")), int(below)
    else:
        above, under = Fraction(size).limit_denominator(10 ** len(below) - 1).as_integer_ratio()
    mixed = any(piece in _DIGITS for piece in pieces[:start])
    whole, above = divmod(above, under) if mixed else (0, above)
    text = _filled(str(whole) * bool(mixed and (whole or not above)), [p for p in pieces[:start] if p != ","])
    return text + f"{above}/{under}" * bool(above or not mixed) + "".join(map(_literal, pieces[end:]))
