"""Rewriting a JSON Schema as one that llguidance can enforce. The result never allows more than the original.

Objects are closed, references are gathered in one table, and the keywords that pydantic and zod emit are
restated. Sets and patterns with lookaheads have no such form, and become nodes for `json_grammar.py`.
"""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

from isobatch.errors import excerpt
from isobatch.protocol.grammars.patterns import FORMAT_PATTERNS, REAL_TIMES, lookaheads_of

Json = dict[str, Any]

DEFS = "#/$defs/"
MOST_NODES = 50_000
COMPOSITIONS = ("allOf", "anyOf", "oneOf")
# With any of these, the schema itself says which other keys there may be.
OTHER_KEYS = {"additionalProperties", "patternProperties", "unevaluatedProperties", "propertyNames"}
BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
COUNTS = {f"{end}{what}" for end in ("min", "max") for what in ("Length", "Items", "Properties")}
PLAIN = {"type", "enum", "const", "required", "pattern", "format", *BOUNDS, *COUNTS}
NESTING = {"$ref", "properties", "items", "prefixItems", "additionalItems", *COMPOSITIONS, *OTHER_KEYS}
REFUSED = {
    "not", "if", "then", "else", "contains", "minContains", "maxContains", "dependencies",
    "dependentRequired", "dependentSchemas", "unevaluatedItems", "$dynamicRef", "$recursiveRef",
}  # fmt: skip
# As in the standard, any other word is a comment.
KEYWORDS = PLAIN | NESTING | REFUSED | {"uniqueItems"}
KNOWN_FORMATS = {"date", "date-time", "time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"}
# These allow any string.
FREE_FORMATS = {"password", "binary", "path"}
CHECK_LATER = "Remove it, and check the answers afterwards."


class Unenforceable(Exception):
    def __init__(self, field: str, problem: str) -> None:
        super().__init__(f"{f'in the field {excerpt(field)}, ' * bool(field)}{problem}")


@dataclass(frozen=True)
class SetOf:
    """An array of distinct members, each of which is given as JSON text."""

    members: list[str]
    least: int
    most: int


@dataclass(frozen=True)
class Matching:
    """A string that matches the whole of each `wanted` expression, and of no `barred` one."""

    wanted: list[str]
    barred: list[str]


@dataclass(frozen=True)
class _Place:
    field: str
    base: int
    """The id() of the schema that pointers start from."""
    closes: bool
    """Whether objects at and below it may be closed."""
    joined: frozenset[str] | None = None
    """In one of several schemas for the same object: the properties that more than one of them has."""

    def below(self, step: str, name: str | None = None) -> "_Place":
        closes = self.closes and name not in (self.joined or ())
        return _Place(f"{self.field}{step}".lstrip("."), self.base, closes)


class Adapted:
    def __init__(self, schema: Json, closes: bool = True) -> None:
        """Raises Unenforceable."""
        self.defs: dict[str, Any] = {}
        self.fields: list[tuple[str, Any]] = []
        """Each part of the result with its field's name, the innermost first."""
        self._names: dict[object, str] = {}
        self._bases = {id(schema): schema}
        self._anchors = {"": schema} | dict(_anchors_in(schema))
        self._left = MOST_NODES
        self.root = self._adapt(schema, _Place("", id(schema), closes))

    def _adapt(self, schema: Any, place: _Place) -> Any:
        if not isinstance(schema, dict):
            return schema
        if isinstance(schema.get("$id"), str) and not schema["$id"].startswith("#"):
            self._bases[id(schema)] = schema
            place = _Place(place.field, id(schema), place.closes, place.joined)
        own = {name: value for name, value in schema.items() if name in KEYWORDS}
        if refused := own.keys() & REFUSED:
            raise Unenforceable(place.field, f'"{min(refused)}" cannot guide an answer. {CHECK_LATER}')
        if own.keys() == {"allOf"} and isinstance(own["allOf"], list) and len(own["allOf"]) == 1:
            return self._adapt(own["allOf"][0], place)
        if isinstance(own.get("type"), list) and own.keys() & {"uniqueItems", "pattern"}:
            return {"anyOf": [self._adapt(own | {"type": each}, place) for each in own["type"]]}
        result = self._unique(own, place) or _string(own, place.field) or self._nested(own, place)
        self.fields.append((place.field, result))
        return result

    def _nested(self, own: Json, place: _Place) -> Json:
        self._name_keys(own, place)
        parts, inner = list(self._in_place(own, place, set())), place
        alone = len(own.keys() - {"type"}) == 1 and own.keys() & {"$ref", "anyOf", "oneOf"}
        declared = Counter(name for part in parts for name in _of_kind(part, "properties", dict))
        if not alone:
            shared = frozenset(name for name, count in declared.items() if count > 1)
            inner = _Place(place.field, place.base, place.closes, shared | (place.joined or frozenset()))
        result = {name: self._keyword(name, value, inner) for name, value in own.items()}
        if "unevaluatedProperties" in result:
            other = result.pop("unevaluatedProperties")
            if not any("additionalProperties" in part for part in parts):
                result["properties"] = dict.fromkeys(declared, True) | _of_kind(result, "properties", dict)
                result["additionalProperties"] = other
        elif place.closes and place.joined is None and not alone and declared:
            required = [name for part in parts for name in _of_kind(part, "required", list)]
            names = dict.fromkeys([*declared, *(name for name in required if isinstance(name, str))], True)
            least = max(_of_kind(part, "minProperties", int) for part in parts)
            if least <= len(names) and not any(part.keys() & OTHER_KEYS for part in parts):
                result["properties"] = names | _of_kind(result, "properties", dict)
                result["additionalProperties"] = False
            if not any(part.keys() & {"type", "enum", "const"} for part in parts):
                result["type"] = "object"
        return result

    def _keyword(self, name: str, value: Any, place: _Place) -> Any:
        if name == "$ref":
            target, base = self._target(value, place)
            key = id(target), place.closes, place.joined
            if key not in self._names:
                self._names[key] = f"d{len(self._names)}"
                there = _Place(place.field, base, place.closes, place.joined)
                self.defs[self._names[key]] = self._adapt(target, there)
            return DEFS + self._names[key]
        if name in COMPOSITIONS and isinstance(value, list):
            return [self._adapt(each, place) for each in (_options(value) if name == "anyOf" else value)]
        if name in ("properties", "patternProperties") and isinstance(value, dict):
            return {key: self._adapt(each, place.below(f".{key}", key)) for key, each in value.items()}
        if name in ("items", "prefixItems") and isinstance(value, list):
            return [self._adapt(each, place.below(f"[{i}]")) for i, each in enumerate(value)]
        if name in NESTING:
            return self._adapt(value, place.below(".*" if name in OTHER_KEYS else "[]"))
        return value

    def _in_place(self, schema: Any, place: _Place, seen: set[int]) -> Iterator[Json]:
        """The schema, and all that speak of the same value."""
        self._left -= 1
        if self._left < 0:
            raise Unenforceable("", f"its references expand to more than {MOST_NODES:,} parts.")
        if isinstance(schema, dict) and id(schema) not in seen:
            seen.add(id(schema))
            if "$ref" in schema:
                yield from self._in_place(self._target(schema["$ref"], place)[0], place, seen)
            for each in _of_kind(schema, "allOf", list):
                yield from self._in_place(each, place, seen)
            yield schema
            for each in _of_kind(schema, "anyOf", list) + _of_kind(schema, "oneOf", list):
                yield from self._in_place(each, place, seen)

    def _target(self, reference: Any, place: _Place) -> tuple[Any, int]:
        """What a `$ref` points to, and its base."""
        try:
            name, _, pointer = reference.partition("#")
            target = base = self._anchors[name] if name else self._bases[place.base]
            if pointer and not pointer.startswith("/"):
                return self._anchors[f"#{pointer}"], place.base
            for step in unquote(pointer).split("/")[1:]:
                step = step.replace("~1", "/").replace("~0", "~")
                target = target[int(step) if isinstance(target, list) else step]
        except (AttributeError, LookupError, TypeError, ValueError):
            problem = f"$ref is {excerpt(reference)}, which is not in the schema. Copy it into $defs."
            raise Unenforceable(place.field, problem) from None
        self._bases[id(base)] = base
        return target, id(base)

    def _resolved(self, schema: Any, place: _Place) -> Json:
        """The keywords of a schema that may be a reference. One that is not understood has none."""
        if isinstance(schema, dict) and schema.keys() & KEYWORDS == {"$ref"}:
            schema = self._target(schema["$ref"], place)[0]
        return {k: v for k, v in schema.items() if k in KEYWORDS} if isinstance(schema, dict) else {}

    def _listed(self, schema: Any, place: _Place) -> list[Any] | None:
        """All the values that a schema allows, if it lists them."""
        own = self._resolved(schema, place)
        if own.keys() == {"anyOf"} and isinstance(own["anyOf"], list):
            options = [self._listed(each, place) for each in own["anyOf"]]
            return None if None in options else [value for each in options for value in each or ()]
        values = [own["const"]] if "const" in own else own.get("enum")
        if len(own.keys() - {"type"}) != 1 or not isinstance(values, list):
            return None
        kinds = {"string": (str,), "integer": (int,), "number": (int, float), "boolean": (bool,)}
        fitting = kinds.get(str(own.get("type")), ()) if "type" in own else None
        return values if fitting is None or all(type(value) in fitting for value in values) else None

    def _unique(self, own: Json, place: _Place) -> SetOf | None:
        if not own.pop("uniqueItems", False) or own.get("type", "array") != "array":
            return None
        least, most = own.get("minItems", 0), own.get("maxItems", MOST_NODES)
        if most in (0, 1):
            return None
        values = self._listed(own.get("items"), place)
        simple = own.keys() <= {"type", "items", "minItems", "maxItems"} and type(least) is type(most) is int
        if not values or not simple or any(isinstance(value, dict | list) for value in values):
            advice = "List them with enum, or use a plain list and drop repeats afterwards."
            raise Unenforceable(place.field, f"uniqueItems needs to know the possible items. {advice}")
        distinct = {(value, isinstance(value, bool)): value for value in values}  # 1 is 1.0, but not true.
        if least > min(most, len(distinct)):
            raise Unenforceable(place.field, "minItems is more than there can be.")
        members = [json.dumps(value, ensure_ascii=False) for value in distinct.values()]
        return SetOf(members, least, min(most, len(members)))

    def _name_keys(self, own: Json, place: _Place) -> None:
        """Restates `propertyNames`."""
        given = own.pop("propertyNames", True)
        rules = {k: v for k, v in self._resolved(given, place).items() if (k, v) != ("type", "string")}
        if not rules and given is not False:
            return
        values, names = own.get("additionalProperties", True), self._listed(given, place)
        pattern, length = rules.get("pattern") or FORMAT_PATTERNS.get(str(rules.get("format"))), rules.keys()
        if not pattern and rules and length <= {"minLength", "maxLength"}:
            pattern = f"^.{{{rules.get('minLength', 0)},{rules.get('maxLength', '')}}}$"
        elif rules.keys() - {"pattern", "format"}:
            pattern = None
        if own.keys() & {"properties", "patternProperties"} or not (names or isinstance(pattern, str)):
            advice = "Give it an enum, a pattern or a length, and no properties beside it."
            raise Unenforceable(place.field, f"propertyNames is too complex. {advice}")
        if names:
            own["properties"] = {name: values for name in names if isinstance(name, str)}
        else:
            own["patternProperties"] = {pattern: values}
        own["additionalProperties"] = False


def _string(own: Json, field: str) -> Matching | None:
    """Restates `format` in place. A pattern with lookaheads gives a node."""
    name, pattern = own.get("format"), own.get("pattern")
    if own.get("type", "string") != "string":
        if isinstance(own["type"], str):
            own.pop("pattern", None)
        return None
    if isinstance(pattern, str) and (found := lookaheads_of(pattern)):
        if found == ([], []) or own.keys() - {"type", "pattern", "format", "minLength", "maxLength"}:
            advice = "Only lookaheads at its very start can guide an answer. Write it without the others."
            raise Unenforceable(field, f"the pattern has a lookaround. {advice}")
        length = f"(?s:.){{{own.get('minLength', 0)},{own.get('maxLength', '')}}}"
        shape = [FORMAT_PATTERNS[name][1:-1]] if isinstance(name, str) and name in FORMAT_PATTERNS else []
        return Matching([*found[0], length, *shape], found[1])
    if not isinstance(name, str):
        return None
    extra = REAL_TIMES.get(name)
    if name not in KNOWN_FORMATS:
        del own["format"]
        # zod names its own checks as formats, and spells each out in a pattern.
        if not (pattern or name in FREE_FORMATS or (extra := FORMAT_PATTERNS.get(name))):
            raise Unenforceable(field, f"the format {excerpt(name)} is not known. Give a pattern for it.")
    if extra and pattern:
        own["allOf"] = [*_of_kind(own, "allOf", list), {"pattern": extra}]
    elif extra:
        own["pattern"] = extra
    return None


def _options(given: list[Any]) -> list[Any]:
    """Less zod's `undefined`, and a decimal's spelling as a string if that cannot be enforced."""
    has_number = any(isinstance(each, dict) and each.get("type") == "number" for each in given)

    def is_needless(each: Any) -> bool:
        pattern = each.get("pattern") if isinstance(each, dict) else None
        hard = isinstance(pattern, str) and lookaheads_of(pattern) == ([], [])
        return bool(each == {"not": {}} or (has_number and hard))

    return [each for each in given if not is_needless(each)] or given


def _of_kind(schema: Json, name: str, kind: Any) -> Any:
    """A keyword's value, or an empty one if it is missing or malformed. llguidance reports the latter."""
    return value if isinstance(value := schema.get(name), kind) else kind()


def _anchors_in(value: Any) -> Iterator[tuple[str, Json]]:
    if isinstance(value, dict):
        for keyword, prefix in (("$id", ""), ("$anchor", "#")):
            if isinstance(value.get(keyword), str):
                yield (prefix + value[keyword]).removesuffix("#"), value
    for each in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _anchors_in(each)
