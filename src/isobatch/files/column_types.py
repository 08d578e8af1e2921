"""Types for columns of loosely typed values. Whatever fits no other type is kept as text."""

import datetime
import functools
from decimal import Decimal
from typing import Any

from isobatch.files.table import cell_text

# None until a value is seen; a name; a list of one type; or a dict of types.
Type = Any
MAX_FIELDS = 256
_NAMES = {
    bool: "boolean",
    float: "number",
    Decimal: "number",
    datetime.date: "date",
    datetime.datetime: "time",
}


def type_of(value: object) -> Type:
    if isinstance(value, list):
        item = None
        for each in value:
            item = merged(item, type_of(each))
        return [item]
    if isinstance(value, dict):
        return {name: type_of(each) for name, each in value.items()}
    if type(value) is int:
        return "integer" if abs(value) <= 2**53 else "long" if abs(value) < 2**63 else "string"
    if isinstance(value, Decimal) and Decimal(repr(float(value))) != value:
        return "string"  # A float would lose digits.
    return None if value is None else _NAMES.get(type(value), "string")


def merged(a: Type, b: Type) -> Type:
    if a is None or b is None or a == b:
        return b if a is None else a
    if isinstance(a, list) and isinstance(b, list):
        return [merged(a[0], b[0])]
    if isinstance(a, dict) and isinstance(b, dict) and len(a | b) <= MAX_FIELDS:
        return {name: merged(a.get(name), b.get(name)) for name in a | b}
    return next(
        (wide for wide in ("number", "long") if [a, b] in ([wide, "integer"], ["integer", wide])), "string"
    )


def type_in_schema(schema: object, root: dict[str, Any], depth: int = 8) -> Type:
    """The type of the values that a JSON schema allows."""
    if not isinstance(schema, dict) or not depth:
        return "string"
    if isinstance(reference := schema.get("$ref"), str):
        target: Any = root
        for step in reference.split("/")[1:]:
            target = target.get(step) if isinstance(target, dict) else None
        return type_in_schema(target, root, depth - 1)
    kind = schema.get("type")
    if isinstance(values := [schema["const"]] if "const" in schema else schema.get("enum"), list):
        return type_of(values)[0]
    options = [schema | {"type": each} for each in kind] if isinstance(kind, list) else []
    listed = schema.get("anyOf") or schema.get("oneOf")
    if options := options or (listed if not kind and isinstance(listed, list) else []):
        found = None
        for option in options:
            found = merged(found, type_in_schema(option, root, depth - 1))
        return found
    if kind == "array" and isinstance(schema.get("items"), dict) and "prefixItems" not in schema:
        return [type_in_schema(schema["items"], root, depth - 1)]
    if kind in ("object", None) and isinstance(schema.get("properties"), dict):
        return {name: type_in_schema(each, root, depth - 1) for name, each in schema["properties"].items()}
    return None if kind == "null" else kind if kind in ("boolean", "integer", "number") else "string"


def widened(type: Type, value: object) -> Type:
    """The type, with text in place of each kind of number that cannot hold what `value` has there."""
    if isinstance(type, list) and isinstance(value, list):
        return [functools.reduce(widened, value, type[0])]
    if isinstance(type, dict) and isinstance(value, dict):
        return {name: widened(each, value.get(name)) for name, each in type.items()}
    if type in ("integer", "long", "number") and isinstance(value, int | float | str):
        too_large = isinstance(value, str) or (type != "number" and abs(value) >= 2**63)
        return "string" if too_large else type
    return type


def arrow_type(type: Type) -> Any:
    import pyarrow as pa

    if isinstance(type, list):
        return pa.list_(arrow_type(type[0]))
    if isinstance(type, dict):
        return pa.struct({name: arrow_type(each) for name, each in type.items()}) if type else pa.string()
    return {
        "boolean": pa.bool_(),
        "integer": pa.int64(),
        "long": pa.int64(),
        "number": pa.float64(),
        "float32": pa.float32(),
        "date": pa.date32(),
        "time": pa.timestamp("us"),
    }.get(type, pa.string())


def conform(value: Any, type: Type) -> Any:
    """The value as Arrow takes it."""
    if value is None or type == ["float32"]:
        return value
    if isinstance(type, list):
        return [conform(each, type[0]) for each in value] if isinstance(value, list) else None
    if type and isinstance(type, dict):
        return (
            {n: conform(value.get(n), each) for n, each in type.items()} if isinstance(value, dict) else None
        )
    if type in ("integer", "long"):
        return int(value)
    if type == "number":
        return float(Decimal(value) if isinstance(value, int) else value)
    return value if type in ("boolean", "date", "time") else cell_text(value)
