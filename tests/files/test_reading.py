"""Tables as people save them give the clean file's result, or a message that names the cause."""

import codecs
import csv
import datetime
import gzip
import json

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import isobatch
from isobatch.files.places import place_of
from isobatch.files.reading import Reading
from isobatch.files.shard import share_read
from isobatch.files.tables import Tables
from support.tables import REVIEWS, csv_text, jsonl_text

CLEAN, LINES = csv_text(REVIEWS), jsonl_text(REVIEWS)
SAVED = {
    "bom.csv": codecs.BOM_UTF8 + CLEAN.encode(),
    "utf-16.txt": csv_text(REVIEWS, delimiter="\t").encode("utf-16"),
    "crlf.csv": csv_text(REVIEWS, lineterminator="\r\n"),
    "cr.csv": csv_text(REVIEWS, lineterminator="\r", quoting=csv.QUOTE_ALL),
    "semicolons.csv": "sep=;\n" + csv_text(REVIEWS, delimiter=";"),
    "pipes.csv": csv_text(REVIEWS, delimiter="|"),
    "tabs.tsv": csv_text(REVIEWS, delimiter="\t"),
    "empty-rows.csv": "\n" + CLEAN.replace("008", "\n,,\n008") + ",,\n\n",
    "title.csv": "Reviews, March,\n,,\n" + CLEAN,
    "padded.csv": csv_text(REVIEWS, lineterminator=",,\n", quoting=csv.QUOTE_ALL),
    "spaces.csv": csv_text(REVIEWS, quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "joined.csv": csv_text(REVIEWS[:2]) + "\ufeff" + csv_text(REVIEWS[2:]),
    "reordered.csv": csv_text(REVIEWS[:2]) + csv_text([dict(reversed(r.items())) for r in REVIEWS[2:]]),
    "packed.csv.gz": gzip.compress(CLEAN.encode()),
    "lines.jsonl": LINES,
    "powershell.jsonl": LINES.replace("\n", "\r\n\r\n").encode("utf-16"),
    "lines.jsonl.gz": gzip.compress(LINES.encode()),
    "array.json": json.dumps(REVIEWS, indent=2),
}


@pytest.mark.parametrize("name", SAVED)
def test_files_as_people_save_them(table, name):
    digest = table.run(REVIEWS).digest
    expected = table.rows()
    assert [{key: row[key] for key in REVIEWS[0]} for row in expected] == REVIEWS
    assert table.run(SAVED[name], name, overwrite=True).digest == digest
    assert table.rows() == expected


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-be", "utf-16-le"])
def test_an_encoding_without_a_mark_must_be_named(table, encoding):
    digest = table.run(REVIEWS).digest
    with pytest.raises(isobatch.SetupError, match=f"line [12]: .*--encoding.*{encoding}"):
        table.run(CLEAN.encode(encoding), overwrite=True)
    assert table.run(overwrite=True, encoding=encoding).digest == digest
    assert not isobatch.verify(table.input, table.output).wrong


def test_the_digest_does_see_a_misread_character(table):
    digest = table.run(REVIEWS).digest
    assert table.run(CLEAN, overwrite=True, encoding="latin-1").digest != digest


def test_a_line_break_in_a_cell_is_kept_but_asks_the_same(table):
    digest = table.run(REVIEWS).digest
    assert table.run(CLEAN.replace("\n", "\r\n"), overwrite=True).digest == digest
    assert table.column("text")[1] == "Two lines:\r\nthe second"


def read(path, wanted=("text",), **reading):
    return list(Tables(place_of(path), wanted, Reading(**reading)).rows())


CELL = st.text(st.sampled_from('ab ,;|\t"\n\r\\é字'), max_size=6)


@given(st.lists(st.tuples(CELL, CELL), max_size=5), st.sampled_from(",;\t"))
def test_whatever_a_csv_writer_writes_is_read_back(tmp_path_factory, pairs, delimiter):
    if delimiter == "\t":  # A cell of several lines that each look like a row is read as those rows.
        pairs = [pair for pair in pairs if not ({"\n", "\r"} & set("".join(pair)) and "\t" in "".join(pair))]
    rows = [{"id": str(i), "text": a, "more": b} for i, (a, b) in enumerate([("x", "y"), *pairs])]
    path = tmp_path_factory.getbasetemp() / "written.csv"
    path.write_bytes(csv_text(rows, delimiter=delimiter, lineterminator="\r\n").encode())
    assert [(row.cells, row.problem) for row in read(path)] == [(row, None) for row in rows]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b"2,one, two", r"has 3. The rest is [' two']"),
        (b"2", "has 1"),
        (b'2,"never closed', "quote"),
        (b'2,"a "b" c"', "quote"),
        (b"2,caf\xe9", "--encoding"),
        (b"2,", "empty"),
        (b"2," + b"a" * 500, "--truncate"),
        (b"2," + b"a" * (17 << 20), "16 MiB"),
    ],
    ids=range(8),
)
def test_a_bad_row_fails_alone(table, line, message):
    table.run('id,text\n1,é\n3,"x, é"\n4,y\n')
    expected = table.rows()
    summary = table.run("id,text\n1,é\n".encode() + line + '\n3,"x, é"\n4,y\n'.encode(), overwrite=True)
    first, bad, *rest = table.rows()
    assert (summary.failed, [first, *rest]) == (1, expected)
    assert bad["error"].startswith("line 3: ") and message in bad["error"]
    assert (bad["output"], bad["finish_reason"]) == (None, None)


def test_quotes_and_commas_that_can_only_be_text(tmp_path):
    (path := tmp_path / "plain.tsv").write_text('text\tlabel\n"Great" film\t1\n"Unclosed\t0\n"a\tb"\t1\n')
    assert [row.cells["text"] for row in read(path)] == ['"Great" film', '"Unclosed', "a\tb"]
    path.write_text('id\ttext\n1\t"I loved it\n2\tplain\n3\tit is 15"\n')
    assert [row.cells["text"] for row in read(path)] == ['"I loved it', "plain", 'it is 15"']
    path.write_text('text\nGood, but long\n"Bad, and; short"\n')
    assert [row.cells["text"] for row in read(path)] == ["Good, but long", "Bad, and; short"]


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        (
            "a.csv",
            "Title\nid,Text\n1,a\n2,b\n",
            r"no column 'text'. Its columns are 'id', 'Text'. Did you mean \{Text\}",
        ),
        ("a.jsonl", '{"txt": 1}\n', "no column 'text'. Its columns are 'txt'"),
        ("a.csv", "text,text\na,b\n", "two columns are called 'text'"),
        ("a.csv", "text\nid,text\n1,a\n", "may be the header"),
        ("a.csv", "Export of id, text, label\nid,label,text\n1,a,b\n", "line 1 or line 2 may be the header"),
        ("a.csv", "kind,Text\nimage,a\ntext,b\nimage,c\n", "Did you mean"),
        ("a.json", '{"data": [\n{"text": "a"}\n]}', "--records"),
        ("a.csv", "text,output\na,b\n", "--output-column"),
        ("a.csv", "id,text\n1,Привет всем\n".encode("cp1251"), "--encoding"),
        ("a.csv", "id,text\n", "no rows"),
        ("a.csv", "", "no rows"),
        (
            "a.json",
            '{"data": [{"qas": [{"text": "a"}]}]}',
            "--records can take the rows from data or data.qas",
        ),
        ("a.json", '[{"text": "a"},', "neither one JSON document"),
        ("a.jsonl", '{"custom_id": "a", "body": {}, "text": "a"}\n', "Batch file"),
        ("a.parquet", b"PAR1 and no more", "as Parquet"),
        ("a.xlsx", b"PK\x03\x04 and no more", "cannot be read as a workbook"),
        ("a.xls", b"\xd0\xcf\x11\xe0", "cannot be read as a workbook"),
    ],
    ids=range(17),
)
def test_refusals_come_before_the_model_loads(table, name, data, message):
    with pytest.raises(isobatch.SetupError, match=message):
        table.run(data, name, model="./no such model")
    assert list(table.folder.iterdir()) == [table.input]


def test_what_is_ambiguous_can_be_named(table):
    table.run("id:text\n1:Привет\n".encode("cp1251"), encoding="cp1251", delimiter=":")
    assert table.column("text") == ["Привет"]
    document = {"data": [{"title": "T", "qas": [{"text": "a"}, {"text": "b"}]}]}
    table.run(json.dumps(document), "a.json", records="data.qas", overwrite=True)
    assert (table.column("title"), table.column("text")) == (["T", "T"], ["a", "b"])


def test_a_workbook(table):
    book = openpyxl.Workbook()
    book.active.append(["Notes only"])
    sheet = book.create_sheet("March")
    for row in (
        ["Reviews"],
        [],
        ["id", "text", "day"],
        [7, "a\nb", datetime.date(2024, 3, 1)],
        [],
        ["08", 5, None, "!"],
    ):
        sheet.append(row)
    sheet["A4"].number_format = "000"
    table.input = table.folder / "in.xlsx"
    book.save(table.input)
    table.run()
    assert [list(row.values())[:3] for row in table.rows()] == [
        ["007", "a\nb", "2024-03-01"],
        ["08", 5, None],
    ]
    assert table.column("column 4") == [None, "!"]
    book.create_sheet("April").append(["text"])
    book.save(table.input)
    with pytest.raises(isobatch.SetupError, match=r"'March', 'April'\. Choose one with --sheet"):
        table.run()
    assert table.run(sheet="March").resumed == 2


@pytest.mark.parametrize("input", ["parts", "parts/*.parquet", "**/p-*"])
def test_shards_are_one_table_in_natural_order(table, input):
    digest = table.run(REVIEWS).digest
    (folder := table.folder / "parts").mkdir()
    pq.write_table(pa.Table.from_pylist(REVIEWS[:1]).drop(["note"]), folder / "p-2.parquet")
    pq.write_table(pa.Table.from_pylist([*REVIEWS[1:], {"id": "x"}]), folder / "p-10.parquet")
    (folder / "_SUCCESS").touch()
    table.input, table.output = table.folder / input, table.folder / "all.parquet"
    assert table.run(limit=4).digest == digest
    table.run()
    assert table.column("note") == [None, "", "NA", "=1+1", None]
    assert table.column("error")[-1].removeprefix("parts/").startswith("p-10.parquet, row 4: ")
    table.output = folder / "p-99.parquet"
    with pytest.raises(isobatch.SetupError, match="both the input and the output"):
        table.run()


@pytest.mark.parametrize("name", ["out.parquet", "out.csv"])
def test_partitions_links_and_empty_parts(table, name):
    table.input, table.output = table.folder / "parts", table.folder / name
    pq.write_to_dataset(pa.table({"text": ["a", "b"], "year": [2020, 2021]}), table.input, ["year"])
    (table.input / "year=2021").rename(table.folder / "elsewhere")
    (table.input / "year=2021").symlink_to(table.folder / "elsewhere")
    (table.input / "loop").symlink_to(table.input)
    (table.input / "empty.parquet").touch()
    assert not table.run(prompt="{year}: {text}").failed
    assert (table.column("text"), table.column("year")) == (["a", "b"], ["2020", "2021"])


def test_pythons_nan_is_a_gap(table):
    table.run(json.dumps({"text": 'NaN \\" NaN', "score": float("nan"), "top": float("-inf")}), "in.jsonl")
    assert list(table.rows()[0].values())[:3] == ['NaN \\" NaN', None, None]


def test_a_mixture_of_encodings_is_not_garbled(table):
    table.run("id,text\n1,José\n".encode() + "2,café\n3,thé\n".encode("cp1252"))
    assert table.column("text")[0] == "José" and "--encoding" in table.column("error")[1]


def test_progress_counts_only_the_shards_that_were_read(tmp_path):
    for name in "abcd":
        (tmp_path / f"{name}.csv").write_text("text\nx\n")
    tables = Tables(place_of(tmp_path), ["text"], Reading())
    assert [share_read(tables.shards) for _ in tables.rows()] == [0.25, 0.5, 0.75, 1]
