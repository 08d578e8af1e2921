"""Images in tables, Batch files and the server."""

import json
import logging
import shutil
import signal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import isobatch
from isobatch.jobs.inputs import image_cells
from support.batches import error_of, read_records, write_rows
from support.images import chat_of, file_of, picture, url_of
from support.servers import Server
from support.tables import jsonl_text

FILES = [file_of(picture(name)) for name in "aba"]
NAMES = ["a.png", "more/b.PNG", "more\\a copy.png"]
QUESTION = "Read this: {page} What is {field}?"


@pytest.fixture
def pages(table, seeing):
    """A job on a folder of images."""
    table.options |= {"model": seeing("idefics3")[0], "prompt": QUESTION}
    (table.folder / "scans/more").mkdir(parents=True)
    for name, data in zip(NAMES, FILES, strict=True):
        (table.folder / "scans" / name.replace("\\", "/")).write_bytes(data)
    return table


def rows_of(cells):
    return [{"page": cell, "field": f"field {i}"} for i, cell in enumerate(cells)]


def parquet_of(cells):
    pq.write_table(pa.Table.from_pylist(rows_of(cells)), sink := pa.BufferOutputStream())
    return sink.getvalue().to_pybytes()


def test_every_kind_of_column_gives_the_chats_answer(pages):
    chats = [chat_of("Read this: ", data, f" What is field {i}?") for i, data in enumerate(FILES)]
    expected = [
        each.text for each in isobatch.LLM(pages.options["model"]).chat(chats, max_tokens=6, temperature=0)
    ]
    structs, in_folder = (
        [{"bytes": data, "path": "x.png"} for data in FILES],
        {"image_folder": pages.folder / "scans"},
    )
    encoded = [url_of(data).partition(",")[2] for data in FILES]
    for data, name, options in [
        (parquet_of(FILES), "bytes.parquet", {}),
        (parquet_of(structs), "structs.parquet", {}),
        (parquet_of([[each] for each in structs]), "lists.parquet", {}),
        (parquet_of([{"bytes": None, "path": name} for name in NAMES]), "paths.parquet", in_folder),
        (jsonl_text(rows_of(map(url_of, FILES))), "urls.jsonl", {}),
        (rows_of(NAMES), "paths.csv", in_folder),
        (rows_of(encoded), "base64.csv", {}),
        (rows_of(map(repr, structs)), "from pandas.csv", {}),
        (rows_of(json.dumps({"bytes": each, "path": None}) for each in encoded), "our own.csv", {}),
    ]:
        pages.run(data, name, overwrite=True, **options)
        assert pages.column("output") == expected
        assert not isobatch.verify(pages.input, pages.output).wrong
    assert len(set(expected)) > 1


def test_labels_and_a_schema_take_images(pages):
    pages.run(parquet_of(FILES), "in.parquet", prompt="{page}", labels="cat,dog", max_tokens=None)
    first, second, third = pages.column("probabilities")
    assert first == third != second
    pages.run(prompt="{page}", schema={"type": "boolean"}, overwrite=True, image_detail="low")
    assert set(pages.column("output")) <= {"true", "false"}


def test_a_cell_that_gives_no_image_fails_its_row(pages):
    (pages.folder / "secret.png").write_bytes(FILES[0])
    (pages.folder / "scans/cut.png").write_bytes(FILES[0][:-300])
    said = {
        "../secret.png": "outside --image-folder",
        str(pages.folder / "secret.png"): "outside --image-folder",
        "http://localhost/a.png": "none is fetched",
        "lost.png": "No such file",
        "more": "must be a file",
        "cut.png": "The image is damaged",
        "": "has no image",
    }
    summary = pages.run(rows_of([*said, "a.png"]), image_folder=pages.folder / "scans")
    *errors, last = pages.column("error")
    assert all(part in error for part, error in zip(said.values(), errors, strict=True))
    assert (last, summary.succeeded) == (None, 1)


def test_a_list_of_more_images_than_memory_may_hold_fails_its_row(pages, monkeypatch):
    monkeypatch.setattr(image_cells, "MAX_CELL_BYTES", 2 * len(FILES[0]))
    rows = rows_of([["a.png"] * 3, [url_of(FILES[0])] * 3, ["a.png"] * 2])
    pages.run(jsonl_text(rows), "in.jsonl", image_folder=pages.folder / "scans")
    *errors, last = pages.column("error")
    assert last is None and all("MiB of images" in error for error in errors)


def test_a_sentence_that_ends_in_a_files_name_stays_text(pages):
    rows = rows_of(NAMES)
    rows[1]["field"] = "the total in invoice.pdf"
    assert pages.run(rows, image_folder=pages.folder / "scans").succeeded == 3


def test_a_name_is_found_however_its_accents_are_composed(pages):
    for name in ("\xe9.png", "a\u0308.png"):
        (pages.folder / "scans" / name).write_bytes(FILES[0])
    assert pages.run(rows_of(["e\u0301.png", "\xe4.png"]), image_folder=pages.folder / "scans").succeeded == 2


def test_a_job_follows_its_files_contents_and_not_their_place(pages):
    pages.run(rows_of(NAMES), image_folder=pages.folder / "scans")
    moved = shutil.move(pages.folder / "scans", pages.folder / "moved")
    assert pages.run(image_folder=moved).resumed == 3
    (moved / "a.png").write_bytes(FILES[1])
    assert isobatch.verify(pages.input, pages.output, image_folder=moved).wrong


def test_what_is_said_before_a_job_starts(pages, tiny, caplog):
    with pytest.raises(isobatch.SetupError, match=r"'page' holds images .* reads only text"):
        pages.run(parquet_of(FILES), "in.parquet", model=tiny)
    with pytest.raises(isobatch.SetupError, match="--pack"):
        pages.run(labels="a,b", pack=2, max_tokens=None)
    options = {key: pages.options[key] for key in ("model", "prompt")}
    assert "<row_1_col_1><image>" in isobatch.preview(pages.input, **options).prompt
    with pytest.raises(isobatch.SetupError, match="No column of the prompt names an image"):
        pages.run(rows_of(["text"]), "in.csv", image_folder=pages.folder)
    with caplog.at_level(logging.WARNING):
        pages.run(rows_of(NAMES))
    assert "give --image-folder" in caplog.text


def test_a_chat_a_response_a_batch_and_the_server_agree(seeing, tmp_path):
    folder, fields = seeing("qwen3_vl")[0], {"temperature": 0, "top_logprobs": 1}
    parts = [
        {"type": "input_image", "image_url": url_of(FILES[0]), "detail": "auto"},
        {"type": "input_text", "text": "Hi"},
    ]
    bodies = {
        "/v1/chat/completions": {"messages": chat_of(FILES[0], "Hi"), "max_tokens": 4, "logprobs": True}
        | fields,
        "/v1/responses": {"input": [{"role": "user", "content": parts}], "max_output_tokens": 4} | fields,
    }
    rows = [{"custom_id": url, "url": url, "body": body} for url, body in bodies.items()]
    stored = json.loads(json.dumps(rows[1]).replace('"image_url"', '"file_id"')) | {"custom_id": "stored"}
    isobatch.run(write_rows(tmp_path / "in.jsonl", [*rows, stored]), tmp_path / "out.jsonl", model=folder)
    *records, refused = read_records(tmp_path / "out.jsonl")
    chat, response = (record["response"]["body"] for record in records)
    scores = chat["choices"][0]["logprobs"]["content"]
    assert scores == response["output"][0]["content"][0]["logprobs"]
    assert "file_id is not supported" in error_of(refused)["message"]
    server = Server(tmp_path, folder).start()
    try:
        body = bodies["/v1/chat/completions"]
        assert server.call("POST", "/v1/chat/completions", body).json["choices"] == chat["choices"]
        assert server.call("POST", "/tokenize", body).json["count"] == chat["usage"]["prompt_tokens"]
        damaged = server.call("POST", "/v1/chat/completions", {"messages": chat_of(FILES[0][:-300])})
        assert (damaged.status, damaged.error["code"]) == (400, "invalid_image")
    finally:
        server.stop(signal.SIGKILL)
