"""A prompt gets a cell as the sheet shows it, and the output keeps its value."""

import datetime
import os
import re
import zipfile
from pathlib import Path

import openpyxl
import pytest
from python_calamine import CalamineWorkbook

from isobatch.errors import SetupError
from isobatch.files import workbook
from isobatch.files.number_formats import shown
from isobatch.files.places import place_of
from isobatch.files.reading import Reading
from isobatch.files.tables import Tables


def rows_of(path, *wanted, prompted=True, **reading):
    return list(Tables(place_of(path), wanted, Reading(**reading)).rows(wanted if prompted else None))


def column(path, name, **more):
    return [row.cells.get(name) for row in rows_of(path, name, **more)]


def edited(source, target, change):
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w") as new:
        for name in old.namelist():
            new.writestr(name, change(old.read(name)))
    return target


def test_formats(cases):
    expected = ["15%", "$1,234.50", "3.30", "02123-4567", "26:00", "Mar-24", "01/03/2024 00:00"]
    assert column(cases / "formats.xlsx", "v")[:7] == expected
    stored = column(cases / "formats.xlsx", "v", prompted=False)
    assert stored[:4] == [0.15, 1234.5, 3.3, "02123-4567"] and stored[5] == datetime.date(2024, 3, 1)


DAY = datetime.datetime(2024, 3, 1, 15, 4, 5, 600000)


@pytest.mark.parametrize(
    ("value", "code", "text"),
    [
        (0.1 + 0.2, "General", "0.3"),
        (1234567890123, "General", "1234567890123"),
        (-2.5, "@", "-2.5"),
        (2.675, "0.00", "2.68"),
        (-0.001, "0.00", "0.00"),
        (0.5, "#.##", ".5"),
        (0.1234, "0.0%", "12.3%"),
        (-1234.5, "#,##0.00_);[Red](#,##0.00)", "(1,234.50)"),
        (0, '_($* #,##0.00_);_($* (#,##0.00);_($* "-"??_);_(@_)', "$ -"),
        (-5, "[$€-407] 0.0", "-€ 5.0"),
        (1234567, '0.0,, "M"', "1.2 M"),
        (5551234567, "[<=9999999]###-####;(###) ###-####", "(555) 123-4567"),
        (1234567, "[<=9999999]###-####;(###) ###-####", "123-4567"),
        (12345, "0.00E+00", "1.23E+04"),
        (0.00012345, "##0.0E+0", "123.5E-6"),
        (99999, "0.0E+0", "1.0E+5"),
        (1.5, "# ?/?", "1 1/2"),
        (0.3, "# ?/8", "2/8"),
        (2, "# ?/?", "2"),
        (1, '"Yes";;"No"', "Yes"),
        (3, 'General "kg"', "3 kg"),
        (DAY, "dddd, mmmm d, yyyy", "Friday, March 1, 2024"),
        (DAY, "[$-409]h:mm AM/PM;@", "3:04 PM"),
        (DAY, "mm:ss.0", "04:05.6"),
        (DAY, "m/d/yy h:mm", "3/1/24 15:04"),
        (DAY, '[$-411]ggge"年"m"月"d"日"', "2024-03-01"),
        (datetime.timedelta(days=2, minutes=1), "[mm]:ss", "2881:00"),
    ],
)
def test_format_codes(value, code, text):
    assert shown(value, code) == text


def test_formulas_without_values_fail_their_rows_alone(table, cases):
    table.input = cases / "formula-rows.xlsx"
    summary = table.run()
    assert (summary.rows, summary.failed, table.column("text")) == (4, 2, ["good", None, None, "bad"])
    assert re.match("row 3: 'text' is a formula.*recalculate and save", table.column("error")[1])


def test_other_formulas(cases, tmp_path):
    def problems(change):
        path = edited(cases / "formula-rows.xlsx", tmp_path / "in.xlsx", change)
        return [bool(row.problem) for row in rows_of(path, "text")]

    def zeros(data):
        return data.replace(b"<v></v>", b"<v>0</v>")

    assert problems(lambda data: re.sub(rb'<row r="5".*</row>', b"", data)) == [False, True, True]
    assert problems(zeros) == [False, True, True, False]  # As XlsxWriter saves them.
    assert not any(problems(lambda data: zeros(data).replace(b"fullCalcOnLoad", b"other")))
    assert not any(problems(lambda data: data.replace(b"><f>", b' t="str"><f>')))  # They gave "".
    assert not any(problems(lambda data: zeros(data).replace(b"<v>0<", b"<v>2<", 1)))  # So the 0 is real.


@pytest.mark.parametrize("epoch", [datetime.datetime(1899, 12, 30), datetime.datetime(1904, 1, 1)])
def test_dates_before_the_calendar_and_units_that_look_like_times(tmp_path, epoch):
    book = openpyxl.Workbook()
    book.epoch, values = epoch, [datetime.date(1850, 6, 1), datetime.datetime(1850, 6, 1, 14, 30), 1234.5]
    for value in ("v", *values):
        book.active.append([value])
    book.active["A4"].number_format = "#,##0.00 CHF"
    book.save(path := tmp_path / "in.xlsx")
    assert column(path, "v") == ["1850-06-01", "1850-06-01 14:30:00", "1,234.50 CHF"]
    assert column(path, "v", prompted=False) == values


def test_merged_cells_errors_and_an_empty_margin(cases, tmp_path):
    assert column(cases / "merged.xlsx", "product") == ["Phone"] * 3
    sheet = (book := openpyxl.Workbook()).active
    for place, value in {"B1": "Title", "B3": "a", "C3": "b", "B4": "tall", "C4": "#N/A", "B6": True}.items():
        sheet[place] = value
    for cells in ("B1:C1", "B4:B5", "C4:C5", "B6:C6"):
        sheet.merge_cells(cells)
    book.save(path := tmp_path / "in.xlsx")
    assert [row.cells for row in rows_of(path, "a", "b")] == [
        {"a": "tall", "b": "#N/A"},
        {"a": "TRUE", "b": "TRUE"},
    ]


def test_escapes_and_the_strict_form(cases):
    assert column(cases / "escapes.xlsx", "text") == ["one\ntwo\x0bthree, typed: _x000D_"]
    assert [row.cells for row in rows_of(cases / "strict.xlsx", "text", prompted=False)] == [
        {"text": "Fine kettle", "stars": 4}
    ]


def test_empty_cells_far_away_cost_nothing(cases, monkeypatch):
    made, cell = [], workbook._Cell
    monkeypatch.setattr(workbook, "_Cell", lambda *given: made.append(1) or cell(*given))
    rows = rows_of(cases / "far-format.xlsx", "text", prompted=False)
    assert len(rows) > 1000 and {len(row.cells) for row in rows} == {2} and len(made) < 3 * len(rows)


def test_a_value_far_away_is_refused(tmp_path):
    sheet = (book := openpyxl.Workbook()).active
    sheet["A1"], sheet["XFD1048576"] = "text", 1
    book.save(path := tmp_path / "in.xlsx")
    with pytest.raises(SetupError, match="stray cell"):
        rows_of(path, "text")


def test_a_number_of_unknown_format_fails_its_row(tmp_path):
    def cell(text, number=None):
        kind = f'"percentage" office:value="{number}"' if number else '"string"'
        return f"<table:table-cell office:value-type={kind}><text:p>{text}</text:p></table:table-cell>"

    rows = "".join(
        f"<table:table-row>{each}</table:table-row>" for each in (cell("v"), cell("a"), cell("15%", 0.15))
    )
    with zipfile.ZipFile(path := tmp_path / "in.ods", "w") as file:
        file.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        file.writestr("META-INF/manifest.xml", "<manifest/>")
        file.writestr("content.xml", f'<all><table:table table:name="S">{rows}</table:table></all>')
    good, bad = rows_of(path, "v")
    assert (
        good.cells == {"v": "a"}
        and ".xlsx" in bad.problem
        and column(path, "v", prompted=False) == ["a", 0.15]
    )


def test_other_projects_workbooks_give_calamines_cells(monkeypatch):
    """Each sheet is read below its first row, whatever that holds."""
    if not (folder := os.environ.get("ISOBATCH_WORKBOOKS")):
        pytest.skip(
            "needs the test workbooks of calamine and readxl, in the folder that ISOBATCH_WORKBOOKS names"
        )
    monkeypatch.setattr(workbook, "check_header", lambda *_: None)
    monkeypatch.setattr(workbook.Header, "columns", lambda *_: [])
    monkeypatch.setattr(workbook.Header, "unnamed", lambda _, index: index)
    monkeypatch.setattr(workbook.Workbook, "_choose", _any_sheet)
    compared = 0
    for path, name, grid in _readable_sheets(Path(folder)):
        found = {row.place: row.cells for row in rows_of(path, prompted=False, sheet=name)}
        for number, values in enumerate(grid[1:], 2):
            for index, value in enumerate(values):
                if str(value).strip():
                    assert _same(found[f"row {number}"][index], value), (path.name, name, number, index)
                    compared += 1
    assert compared > 1000


def _any_sheet(_, book, wanted, name):
    header = workbook.Header(1, ["a"], ["a"])
    return book.get_sheet_by_name(name), [header]


def _readable_sheets(folder):
    for path in sorted(path for path in folder.rglob("*") if path.is_file()):
        try:
            with path.open("rb") as file:
                book = CalamineWorkbook.from_filelike(file)
            sheets = [(name, book.get_sheet_by_name(name).to_python(False)) for name in book.sheet_names]
        except BaseException:  # A panic is no Exception.
            continue
        yield from ((path, name, grid) for name, grid in sheets)


def _same(ours, theirs):
    if isinstance(ours, str) and isinstance(theirs, float):  # A code, with its zeros.
        return int(re.sub(r"\D", "", ours)) == abs(theirs)
    return ours == theirs or str(ours) == f"{theirs} 00:00:00"
