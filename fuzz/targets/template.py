"""Prompt templates, against a reader that takes one character at a time."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from isobatch.errors import SetupError
from isobatch.jobs.inputs.table_spec import table_spec_of
from isobatch.jobs.inputs.template import Template


def seeds(folder: Path) -> Iterator[bytes]:
    yield from (b"Label it.\nReview: {text}\nAnswer:", b'{{"a": {{{ a b }}}}} {c}{a b}', "{é}\r\n".encode())


def check(data: bytes, folder: Path) -> None:
    (path := folder / "prompt.txt").write_bytes(data)
    text = data.decode(errors="surrogateescape")  # As Python decodes a command line.
    for options in ({"prompt": text}, {"prompt_file": path}):
        with suppress(SetupError):
            assert (question := table_spec_of(options)) and question.parts()
    try:
        template = Template(text)
    except SetupError:
        assert _filled(text) is None
        return
    cells = [_cell(name) for name in template.columns]
    assert (whole := template.fill(cells)) == _filled(text)
    head, item, tail = template.in_parts()
    assert "".join(whole.split()) == "".join(f"{head}{item.fill(cells)}{tail}".split())


def _cell(name: str) -> str:
    """It looks like syntax, which it must not become."""
    return f"<{{{name}}}{{{{>"


def _filled(text: str) -> str | None:
    filled, named = "", False
    while text:
        if text[0] not in "{}" or text[:2] in ("{{", "}}"):
            filled, text = filled + text[0], text[1 + (text[0] in "{}") :]
            continue
        name, closed, rest = text[1:].partition("}")
        if text[0] == "}" or not closed or "{" in name or not name.strip():
            return None
        filled, text, named = filled + _cell(name.strip()), rest, True
    return filled if named else None
