import datetime
import zipfile

import pytest
from openpyxl import Workbook

from tests.packing.making import photos
from torchcorn import InputError
from torchcorn.packing.folders import read_folder
from torchcorn.packing.label_files.label_columns import LabelOptions

HEADINGS = ["Sample", "Moisture (%)"]
ROWS = [["007", 11.8], ["8", 12.345], ["B-2", 13]]
EXPECTED = [(sample, value) for sample, value in [("007", "11.8"), ("8", "12.345"), ("B-2", "13")] for _ in "12"]


@pytest.fixture
def folder(tmp_path):
    return photos(tmp_path / "photos", *(f"{sample}_{shot}.png" for sample, _ in ROWS for shot in (1, 2)))


def save(folder, change=None, **sheets):
    book = Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    if change:
        change(sheet)
    book.save(folder / "lab.xlsx")


def read(folder, **options):
    source = read_folder(folder, folder.parent / "out", LabelOptions(**options), skip_bad=False)
    return [(entry.sample, entry.class_name) for entry in source.entries]


@pytest.mark.parametrize(
    "sheets",
    [
        {"Data": [HEADINGS, *ROWS]},
        {"Data": [["Oven 2", datetime.date(2024, 5, 1)], [], *([None, *row] for row in [HEADINGS, *ROWS])]},
        {"Data": [HEADINGS, [7, "11,8"], [8.0, 12.345], [" b-2 ", "13 %"], ["Mean", "=AVERAGE(B2:B4)"]]},
        {"Notes": [["Dried at", 105]], "Data": [HEADINGS, *ROWS], "Empty": []},
        {"May": [HEADINGS, *ROWS[:2]], "June": [HEADINGS, ROWS[2]]},
        {"Weights": [["Sample", "Wet", "Dry"], *([name, 50, 44] for name, _ in ROWS)], "Results": [HEADINGS, *ROWS]},
    ],
    ids=["plain", "title", "text and numbers", "notes", "months", "weights"],
)
def test_workbooks_as_labs_make_them_give_the_same_labels(folder, sheets):
    save(folder, **sheets)
    (folder / "~$lab.xlsx").write_bytes(b"Excel's lock")
    assert read(folder) == EXPECTED


@pytest.mark.parametrize(("style", "scale"), [("0.0%", 100), ('0.0"%"', 1), (r"0.0\%", 1)])
def test_a_percentage_is_the_number_that_is_shown(folder, style, scale):
    def format_cells(sheet):
        for cell in sheet["B"]:
            cell.number_format = style

    save(folder, format_cells, Data=[[name, value / scale] for name, value in ROWS])
    assert read(folder) == EXPECTED


def test_a_formula_gives_its_saved_value(folder):
    save(folder, Data=[HEADINGS, *ROWS[:2], ["B-2", "=26/2"]])
    with pytest.raises(InputError, match=r"sheet Data, row 4 .* formula, open the file in Excel"):
        read(folder)
    with zipfile.ZipFile(folder / "lab.xlsx") as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(folder / "lab.xlsx", "w") as archive:
        for name, data in parts.items():
            archive.writestr(name, data.replace(b"<v />", b"<v>13</v>").replace(b"<v></v>", b"<v>13</v>"))
    assert read(folder) == EXPECTED


@pytest.mark.parametrize("form", ["merged", "columns", "list"])
def test_a_sample_may_be_written_once_for_its_shots(tmp_path, form):
    folder = photos(tmp_path / "photos", *(f"IMG_{number}.png" for number in range(6)))
    shots = [(row, f"IMG_{2 * n}", f"IMG_{2 * n + 1}.png") for n, row in enumerate(ROWS)]

    def merge(sheet):
        for cells in ("A2:A3", "B2:B3", "A4:A5", "B4:B5", "A6:A7", "B6:B7"):
            sheet.merge_cells(cells)

    if form == "merged":
        save(folder, merge, Data=[[*HEADINGS, "Photo"], *([*row, name] for row, *both in shots for name in both)])
    elif form == "columns":
        save(folder, Data=[[*HEADINGS, "Photo 1", "Photo 2"], *([*row, *both] for row, *both in shots)])
    else:
        save(folder, Data=[[*HEADINGS, "Photos"], *([*row, ", ".join(both)] for row, *both in shots)])
    assert read(folder) == EXPECTED


def test_sheets_that_disagree_are_asked_about(folder):
    save(folder, Old=[HEADINGS, *([name, 1.5] for name, _ in ROWS)], New=[HEADINGS, *ROWS])
    with pytest.raises(InputError, match=r"sheet Old, row 2 and sheet New, row 2 disagree .* --label-column"):
        read(folder)
    assert read(folder, column="New!Moisture (%)") == read(folder, column="new!2") == EXPECTED


@pytest.mark.parametrize("value", [datetime.date(2024, 8, 13), "#DIV/0!", None])
def test_a_cell_that_is_no_value_is_named(folder, value):
    save(folder, Data=[HEADINGS, *ROWS[:2], ["B-2", value]])
    with pytest.raises(InputError, match=r"sheet Data, row 4 \(B-2\)"):
        read(folder)


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("lab.xlsx", b"\xd0\xcf\x11\xe0", "cannot be read as a workbook"),
        ("lab.xls", b"\xd0\xcf\x11\xe0", r"lab\.xls .* Save it as \.xlsx"),
        ("lab.txt", "007\t11.8".encode("utf-16"), "not UTF-8"),
        ("lab.csv", "样品,11.8".encode("gbk"), "not UTF-8"),
    ],
)
def test_a_label_file_that_cannot_be_read_is_named(folder, name, data, message):
    (folder / name).write_bytes(data)
    with pytest.raises(InputError, match=message):
        read(folder)


@pytest.mark.parametrize(
    ("name", "heading", "cell"),
    [
        ("Sample {n} ({k}).png", "Sample", "{n}"),
        ("plot_{n:02}_{k}.png", "Plot no.", "{n}"),
        ("S{n}_{k}.png", "Sample", "S-{n:02}"),
        ("P{n}_rep{k}_2026-03-01_10150{k}.png", "ID", "P{n}"),
    ],
)
def test_a_sample_is_found_as_a_lab_types_it(tmp_path, name, heading, cell):
    folder = photos(tmp_path / "photos", *(name.format(n=n, k=k) for n in (1, 2, 3) for k in (1, 2)))
    rows = [[4 - n, cell.format(n=n), n + 0.5] for n in (3, 2, 1)]
    save(folder, Data=[["Nr", heading, "Moisture"], [None, None, "[%]"], *rows])
    source = read_folder(folder, tmp_path / "out", LabelOptions(), skip_bad=False)
    assert [entry.class_name for entry in source.entries] == ["1.5", "1.5", "2.5", "2.5", "3.5", "3.5"]
    assert (len({entry.sample for entry in source.entries}), source.quantity) == (3, "Moisture (%)")


def test_no_other_column_stands_in_for_formulas_that_were_never_calculated(folder):
    save(folder, Data=[["Sample", "Weight", "Oil"], *([name, 50.5, "=1+1"] for name, _ in ROWS)])
    with pytest.raises(InputError, match="which column holds the labels"):
        read(folder)


def test_a_formatted_cell_far_away_costs_nothing(folder):
    save(folder, lambda sheet: setattr(sheet["XFD1048576"], "number_format", "0.0"), Data=[HEADINGS, *ROWS])
    assert read(folder) == EXPECTED
