"""What an .xlsx file says of its cells beyond their values: formats, errors and formulas never computed.

calamine, which reads the values, reports none of these.
"""

import datetime
import functools
import posixpath
import re
import zipfile
from array import array
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple
from xml.etree import ElementTree
from xml.parsers import expat

import numpy as np

from isobatch.files.number_formats import BUILT_IN, EPOCH, GENERAL, only_looks_like_time


class Note(NamedTuple):
    code: str = GENERAL
    error: str | None = None
    """Such as #N/A."""
    unsaved: bool = False
    """Whether it is a formula whose value the file lacks."""
    verbatim: str | float | None = None
    """If asked for, the value as the file spells it: with its escapes and outer spaces, or its point."""
    value: float | datetime.date | None = None
    """Where calamine's is wrong: a date before the calendar's start, or a number that it takes for a date."""


PLAIN = Note()


class SheetNotes:
    """A few bytes for each cell whose note is not the plain one."""

    def __init__(self, archive: zipfile.ZipFile, sheet: str, verbatim: bool) -> None:
        self._archive = archive
        self._names = {name.lower().replace("\\", "/"): name for name in archive.namelist()}
        self._notes: dict[Note, int] = {}
        self._rows, self._columns, self._numbers = array("I"), array("I"), array("I")
        book = next(
            (path for _, kind, path in self._links("") if kind == "officeDocument"), "xl/workbook.xml"
        )
        links, root = list(self._links(book)), self._tree(book)
        entry = next(each for each in root.iterfind(".//{*}sheet") if each.get("name") == sheet)
        link = next(value for name, value in entry.items() if name.rpartition("}")[2] == "id")
        styles = next((path for _, kind, path in links if kind == "styles"), "xl/styles.xml")
        strings = next((path for _, kind, path in links if kind == "sharedStrings"), "")
        self._strings = list(map(_spelt, self._tree(strings))) if verbatim else None
        # XlsxWriter saves 0 for each formula, and leaves computing them to whoever opens the file.
        stale = any(each.get("fullCalcOnLoad") in ("1", "true") for each in root.iterfind("{*}calcPr"))
        mac = any(each.get("date1904") in ("1", "true") for each in root.iterfind("{*}workbookPr"))
        self._epoch = datetime.datetime(1904, 1, 1) if mac else EPOCH
        self._scan({id: path for id, _, path in links}[link], self._codes(styles), stale)

    def __iter__(self) -> Iterator[tuple[int, int, Note]]:
        """Each with its row and column, from 0, in the order of the rows."""
        notes, order = list(self._notes), np.argsort(self._rows, kind="stable")
        for i in order:
            yield self._rows[i], self._columns[i], notes[self._numbers[i]]

    def _tree(self, path: str) -> ElementTree.Element:
        name = self._names.get(path.lower())
        return ElementTree.fromstring(self._archive.read(name).lstrip() if name else "<none/>")

    def _links(self, part: str) -> Iterator[tuple[str, str, str]]:
        """The id, kind and path of each part that one refers to."""
        folder, name = posixpath.split(part)
        for link in self._tree(posixpath.join(folder, "_rels", f"{name}.rels")):
            path = posixpath.normpath(posixpath.join("/", folder, link.get("Target", "").replace("\\", "/")))
            yield link.get("Id", ""), link.get("Type", "").rpartition("/")[2], path.lstrip("/")

    def _codes(self, styles: str) -> dict[str, str]:
        """For each style's number."""
        root, known = self._tree(styles), {str(id): code for id, code in BUILT_IN.items()}
        for each in root.iterfind("{*}numFmts/{*}numFmt"):
            known[each.get("numFmtId", "")] = each.get("formatCode", GENERAL)
        formats = enumerate(root.iterfind("{*}cellXfs/{*}xf"))
        return {str(number): known.get(each.get("numFmtId", ""), GENERAL) for number, each in formats}

    def _scan(self, path: str, codes: dict[str, str], stale: bool) -> None:
        parser, row, column = expat.ParserCreate(), -1, -1
        cell: dict[str, str] = {}
        value: list[str] = []
        children: list[str] = []
        zeros: list[int] = []

        def start(tag: str, attributes: dict[str, str]) -> None:
            nonlocal row, column, cell
            tag = tag.rpartition(":")[2]
            parser.CharacterDataHandler = (
                value.append if tag in ("v", "t") and "rPh" not in children else None
            )
            if tag == "c":
                cell, column = attributes, column + 1
                if place := attributes.get("r"):
                    letters = place.rstrip("0123456789")
                    row, column = int(place[len(letters) :]) - 1, _column_of(letters)
                value.clear()
                children.clear()
            elif tag == "row":
                row, column = int(attributes.get("r", row + 2)) - 1, -1
            else:
                children.append(tag)
                if tag == "is":
                    value.clear()

        def end(tag: str) -> None:
            nonlocal stale
            parser.CharacterDataHandler = None
            if tag.rpartition(":")[2] != "c":
                return
            kind, text = cell.get("t", "n"), "".join(value).strip()
            is_text = "is" in children or (kind == "str" and "v" in children)
            is_zero = "f" in children and (kind, text) == ("n", "0")
            stale &= not ("f" in children and text and not is_zero)  # It has been computed after all.
            if "f" in children and not is_text and not text:
                note = Note(unsaved=True)
            elif kind == "e":
                note = Note(error=text)
            elif kind in ("n", "d") and text and (code := codes.get(cell.get("s", "0"), GENERAL)) != GENERAL:
                note = Note(code, value=self._corrected(text, code) if kind == "n" else None)
            else:
                note = PLAIN
            if self._strings is not None and text and not note.unsaved:
                note = note._replace(verbatim=_verbatim(kind, "".join(value), self._strings))
            if stale and is_zero:
                zeros.append(len(self._numbers))
            elif note == PLAIN:
                return
            self._rows.append(row)
            self._columns.append(column)
            self._numbers.append(self._notes.setdefault(note, len(self._notes)))

        parser.StartElementHandler, parser.EndElementHandler = start, end
        with self._archive.open(self._names[path.lower()]) as file:
            parser.ParseFile(file)
        for i in zeros if stale else ():
            self._numbers[i] = self._notes.setdefault(Note(unsaved=True), len(self._notes))

    def _corrected(self, text: str, code: str) -> float | datetime.date | None:
        if only_looks_like_time(code):
            return float(text) if self._strings is None else None
        if text.startswith("-") and re.search("[yd]", re.sub(r'"[^"]*"|\[[^\]]*\]|\\.', "", code.lower())):
            with suppress(OverflowError):
                moment = self._epoch + datetime.timedelta(milliseconds=round(float(text) * 86_400_000))
                return moment if moment.time() != datetime.time() else moment.date()
        return None


def _spelt(string: ElementTree.Element) -> str:
    parts = (each.text or "" for path in ("{*}t", "{*}r/{*}t") for each in string.iterfind(path))
    return "".join(parts).replace("x005F_", "")


def _verbatim(kind: str, text: str, strings: list[str]) -> str | float | None:
    """None where calamine gives the same."""
    if kind == "n":
        return float(text) if not text.strip().lstrip("-").isdigit() and float(text).is_integer() else None
    text = strings[int(text)] if kind == "s" else text
    return text.replace("_x000D_", "\r") if "_x" in text or text != text.strip() else None


@functools.lru_cache(1 << 14)
def _column_of(letters: str) -> int:
    return functools.reduce(lambda total, letter: 26 * total + ord(letter) - 64, letters.upper(), 0) - 1
