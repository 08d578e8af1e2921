"""Writing tables, and reading what a job wrote."""

import csv
import gzip
import io
import json

import pyarrow.parquet as pq

import isobatch

REVIEWS = [
    {"id": "007", "text": 'Crème brûlée, "perfect"; 5 €', "note": "1.50"},
    {"id": "008", "text": "Two lines:\nthe second", "note": ""},
    {"id": "009", "text": "{note} <|end|> {{", "note": "NA"},
    {"id": "010", "text": "Two lines:\nthe second", "note": "=1+1"},
]


def csv_text(rows, **dialect):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), **{"lineterminator": "\n"} | dialect)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def jsonl_text(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def read_table(path):
    if path.suffix == ".parquet":
        return pq.read_table(path).to_pylist()
    text = (gzip.decompress if path.suffix == ".gz" else bytes)(path.read_bytes()).decode()
    if ".jsonl" in path.suffixes:
        return [json.loads(line) for line in text.split("\n")[:-1]]
    return list(
        csv.DictReader(io.StringIO(text, newline=""), delimiter="\t" if ".tsv" in path.suffixes else ",")
    )


def numbered(count):
    return [{"id": f"{i:04}", "text": f"{'abc'[i % 3] * 30} row {i}"} for i in range(count)]


class TableJob:
    def __init__(self, folder, model):
        self.folder, self.model = folder, model
        self.input, self.output = folder / "in.csv", folder / "out.jsonl"
        self.options = {"model": model, "prompt": "Review: {text}", "max_tokens": 6, "progress": False}

    @property
    def journal(self):
        return self.output.with_name(f"{self.output.name}.journal")

    @property
    def arguments(self):
        question = ["--prompt", self.options["prompt"], "--max-tokens", self.options["max_tokens"]]
        return ["run", self.input, "-o", self.output, "--model", self.model, *question]

    def write(self, data, name=None):
        """Rows become CSV. Text and bytes are written as they are."""
        self.input = self.folder / name if name else self.input
        data = csv_text(data) if isinstance(data, list) else data
        self.input.write_bytes(data.encode() if isinstance(data, str) else data)

    def run(self, data=None, name=None, **options):
        if data is not None:
            self.write(data, name)
        return isobatch.run(self.input, self.output, **self.options | options)

    def rows(self):
        return read_table(self.output)

    def column(self, name):
        return [row.get(name) for row in self.rows()]
