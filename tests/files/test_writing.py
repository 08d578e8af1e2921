"""Columns come back as they went in, and what the model wrote is never a formula."""

import decimal
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import isobatch
from isobatch.files.column_types import merged, type_of
from isobatch.files.writers import arrow_array
from support.tables import REVIEWS, jsonl_text


@pytest.mark.parametrize("name", ["o.csv", "o.tsv", "o.csv.gz", "o.jsonl.gz", "o.parquet"])
def test_every_format_holds_the_same(table, name):
    options = {"labels": "yes,no", "max_tokens": None}
    table.run(REVIEWS, **options)
    expected = table.rows()
    assert list(expected[0]) == [
        "id",
        "text",
        "note",
        "output",
        "finish_reason",
        "error",
        "probabilities",
        "label_mass",
    ]
    table.output = table.folder / name
    table.run(**options)
    rows = table.rows()
    if "sv" in name:
        rows = [
            row
            | {
                "error": row["error"] or None,
                **{k: json.loads(row[k]) for k in ("probabilities", "label_mass")},
            }
            for row in rows
        ]
    assert rows == expected


def test_parquet_keeps_every_type(table):
    original = pa.table(
        {
            "text": pa.array(["a", "b"]).dictionary_encode(),
            "when": pa.array([1_700_000_000_123_456_789, None], pa.timestamp("ns", "UTC")),
            "price": pa.array([decimal.Decimal("1.50"), None]),
            "small": pa.array([1, None], pa.int8()),
            "blob": [b"\xff", b""],
        }
    )
    table.input, table.output = table.folder / "in.parquet", table.folder / "out.parquet"
    pq.write_table(original, table.input)
    table.run()
    assert pq.read_table(table.output).select(original.column_names).equals(original)
    table.output = table.folder / "out.csv"
    table.run()
    assert (table.column("when")[0], table.column("price")) == (
        "2023-11-14 22:13:20.123456789Z",
        ["1.50", ""],
    )


def test_json_keeps_its_digits_and_its_gaps(table):
    lines = [
        '{"text":"a","n":1.50,"big":123456789012345678901,"tags":[{"k":1}]',
        '{"text":7,"late":true,"n":2',
    ]
    table.run("".join(f"{line}}}\n" for line in lines), "in.jsonl")
    assert [line.partition(',"output"')[0] for line in table.output.read_text().split("\n")[:2]] == lines
    table.output = table.folder / "out.parquet"
    table.run()
    assert [table.column(name) for name in ("text", "n", "big", "tags", "late")] == [
        ["a", "7"],
        [1.5, 2.0],
        ["123456789012345678901", None],
        [[{"k": 1}], None],
        [None, True],
    ]


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=2),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("ab"), inner),
    max_leaves=4,
)


@given(st.lists(VALUES, max_size=4))
def test_any_column_of_json_fits_the_type_found_for_it(values):
    found = None
    for value in values:
        found = merged(found, type_of(value))
    column = arrow_array(values, found)
    pq.write_table(pa.table({"c": column}), pa.BufferOutputStream())
    assert column.is_null().to_pylist() == [value is None for value in values]


@pytest.mark.parametrize(
    ("answer", "cell"),
    [("=1+1", "'=1+1"), ("@a", "'@a"), ("-1+1", "'-1+1"), (" +a", "' +a"), ("-1.5", "-1.5"), ("a=b", "a=b")],
)
def test_an_answer_is_never_a_formula(table, answer, cell):
    options = {"labels": [answer, "z" * 99], "max_tokens": None}
    table.run(REVIEWS[:1], **options)
    assert table.column("output") == [answer]
    table.output = table.folder / "out.csv"
    table.run(**options)
    assert table.column("output") == [cell]


def test_no_column_of_the_input_is_replaced(table):
    table.run(jsonl_text([{"text": "a", "output": 1, "error": 2}]), "in.jsonl", output_column="second")
    (row,) = table.rows()
    assert list(row) == ["text", "output", "error", "second", "finish_reason", "second_error"]
    assert (row["output"], row["error"]) == (1, 2)


def test_a_schemas_fields_become_typed_columns(table, roomy):
    table.options["model"] = roomy
    fields = {
        "n": {"type": "integer", "minimum": 0, "maximum": 9},
        "kind": {"$ref": "#/$defs/kind"},
        "flags": {"type": "array", "items": {"type": "boolean"}, "minItems": 1, "maxItems": 2},
        "maybe": {"anyOf": [{"type": "null"}, {"enum": [1.5, 2]}]},
    }
    schema = {"properties": fields, "required": list(fields), "additionalProperties": False, "type": "object"}
    table.output = table.folder / "out.parquet"
    options = {"schema": schema | {"$defs": {"kind": {"enum": ["a", "b"]}}}, "expand": True}
    table.run(REVIEWS, max_tokens=99, **options)
    types = [field.type for field in pq.read_schema(table.output)][-4:]
    assert types == [pa.int64(), pa.string(), pa.list_(pa.bool_()), pa.float64()]
    for row in table.rows():
        assert {name: row[f"output_{name}"] for name in fields} == json.loads(row["output"])
    assert table.run(max_tokens=5, overwrite=True, **options).truncated == 4
    assert set(table.column("finish_reason")) == {"length"} and set(table.column("output_n")) == {None}


def test_a_format_that_cannot_be_written(table):
    table.output = table.folder / "out.xlsx"
    with pytest.raises(isobatch.SetupError, match=r"must end in \.csv"):
        table.run(REVIEWS)
