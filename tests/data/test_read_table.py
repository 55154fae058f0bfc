"""`read_table` parses text, Excel and Parquet files, or raises an error that names the cause."""

import unicodedata

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pandas.testing import assert_frame_equal

from choicezoo import ChoiceData
from choicezoo.data.read_table import read_table

TABLE = pd.DataFrame(
    {
        "id": ["007", "007", "010", "010"],
        "alt": ["café", "None", "café", "None"],
        "chosen": [1, 0, 0, 1],
        "price": [1.25, -0.5, 1200.0, np.nan],
        "new": [True, False, False, True],
    }
)
CSV = TABLE.to_csv(index=False, lineterminator="\n")


@pytest.fixture
def text_reader(tmp_path):
    """A function that writes `text` to a file and returns the result of `read_table`."""

    def read_text(text, filename="table.csv", encoding="utf-8"):
        path = tmp_path / filename
        path.write_bytes(text.encode(encoding))
        return read_table(path)

    return read_text


VALID_TEXTS = {
    "clean": CSV,
    "byte-order mark": "\ufeff" + CSV,
    "Windows line endings": CSV.replace("\n", "\r\n"),
    "mixed line endings": CSV.replace("\n", "\r\n", 2),
    "tabs": CSV.replace(",", "\t"),
    "semicolons": CSV.replace(",", ";"),
    "decimal commas": CSV.replace(",", ";").replace(".", ","),
    "padded": CSV.replace(",", " , "),
    "quoted": TABLE.to_csv(index=False, quoting=1),
    "blank lines": "\n" + CSV.replace("\n", "\n  \n", 2) + ",,,,\n\n",
    "trailing separators": CSV.replace("\n", ",\n"),
    "title": "Survey\n" + CSV,
    "titles with separators": "Survey, wave 2\nExported 2024-05-01\n\n" + CSV,
    "padded title": "Survey,,,,\nWave:,2,,,\n,,,,\n" + CSV,
    "title over semicolons": "Umfrage, Mai\n" + CSV.replace(",", ";").replace(".", ","),
    "NA": TABLE.to_csv(index=False, na_rep="NA"),
    "exponents": TABLE.to_csv(index=False, float_format="%E"),
    "decomposed accent": CSV.replace("é", unicodedata.normalize("NFD", "é"), 1),
}


@pytest.mark.parametrize("case_name", VALID_TEXTS)
def test_read_table_parses_text_dialects(text_reader, case_name):
    assert_frame_equal(text_reader(VALID_TEXTS[case_name]), TABLE)


@pytest.mark.parametrize("suffix", ["xlsx", "XLSX", "parquet"])
def test_read_table_reads_excel_and_parquet(tmp_path, suffix):
    path = tmp_path / f"table.{suffix}"
    write_table = TABLE.to_parquet if suffix == "parquet" else TABLE.to_excel
    with path.open("wb") as file:
        write_table(file, index=False)

    assert_frame_equal(read_table(path), TABLE)
    data = ChoiceData.from_long(str(path), choice="chosen", alt="alt", task="id")
    assert data.tasks.chosen.tolist() == [1, 0]


def test_read_table_skips_sheet_title(tmp_path):
    path = tmp_path / "book.xlsx"
    with pd.ExcelWriter(path) as writer:
        pd.DataFrame(columns=["Survey"]).to_excel(writer, index=False)
        TABLE.to_excel(writer, startrow=2, startcol=1, index=False)

    assert_frame_equal(read_table(path), TABLE)


def test_read_table_skips_title_above_two_columns(text_reader):
    table = text_reader("Picks,\nuser,item\n1,a\n")

    assert table.to_dict("list") == {"user": [1], "item": ["a"]}


def test_read_table_requires_exactly_one_data_sheet(tmp_path):
    def round_trip_workbook(**sheets):
        path = tmp_path / "book.xlsx"
        with pd.ExcelWriter(path) as writer:
            for name, frame in sheets.items():
                frame.to_excel(writer, sheet_name=name, index=False)
        return read_table(path)

    notes = pd.DataFrame({"Notes": ["Fielded in May"]})

    assert_frame_equal(round_trip_workbook(cover=notes, data=TABLE, more=notes), TABLE)
    with pytest.raises(ValueError, match="Sheets 'may' and 'june'"):
        round_trip_workbook(may=TABLE, june=TABLE)


def test_read_table_rejects_two_titled_data_sheets(tmp_path):
    path = tmp_path / "book.xlsx"
    with pd.ExcelWriter(path) as writer:
        for month in ("May", "June"):
            pd.DataFrame(columns=[month]).to_excel(writer, sheet_name=month, index=False)
            TABLE.to_excel(writer, sheet_name=month, startrow=2, index=False)

    with pytest.raises(ValueError, match="Sheets 'May' and 'June'"):
        read_table(path)


def test_from_long_rejects_ids_that_parse_to_same_number(tmp_path):
    path = tmp_path / "t.csv"
    path.write_text("who,q,alt,y\n1.1,1,a,1\n1.10,2,a,1\n")

    with pytest.raises(ValueError, match=r"'who' holds the ids '1\.1', '1\.10'"):
        ChoiceData.from_long(path, choice="y", alt="alt", task="q", person="who")
    assert len(ChoiceData.from_long(path, choice="y", alt="alt", task="q").table) == 2


def test_read_table_does_not_expand_glob_patterns(text_reader):
    text_reader("a,b\n1,2\n", "wave1.csv")

    assert_frame_equal(text_reader(CSV, "wave[1].csv"), TABLE)


def test_read_table_preserves_text_cells(text_reader):
    ids = ["12345678901234567890123", "12345678901234567890124"]
    text = f'id,name,also,x\n{ids[0]},#1 O\'Hara,"1,2",0.5\n{ids[1]},"a, ""b""",3,1.5\n'

    assert text_reader(text).to_dict("list") == {
        "id": ids,
        "name": ["#1 O'Hara", 'a, "b"'],
        "also": ["1,2", "3"],
        "x": [0.5, 1.5],
    }


def test_read_table_parses_decimal_comma_only_if_unambiguous(text_reader):
    assert text_reader("a;b\n1;1,250\n2;900\n")["b"].tolist() == ["1,250", "900"]
    assert text_reader("a;b\n1,5;1,255\n2;9\n")["b"].tolist() == [1.255, 9]


def test_read_table_accepts_total_as_label(text_reader):
    assert len(text_reader("brand,price\nEsso,2\nShell,3\nTotal,4\n")) == 3


INVALID_TEXTS = {
    "long line": (CSV + "011,bus,1,2,5,True\n", "Line 6 of table.csv.*011,bus"),
    "short line": (CSV + "011,bus,1\n", "Line 6 of table.csv.*011,bus"),
    "late bad line": (CSV + "011,bus,1,2,True\n" * 30000 + "x,y\n", "Line 30006 "),
    "unterminated quote": (CSV.replace("None", '"None', 1), "quote"),
    "no header": ("Survey,,,,\n" + CSV.split("\n", 1)[1], "starts with 'Survey'"),
    "wider rows": ("a,b,c\n1,2,3\n" + "1,2,3,4\n" * 50, "does not fit the table"),
    "totals": ("item,price\na,2\nb,3\nTotal,5\n", "holds totals"),
    "thousands": ("a;b\n1;1.250\n2;900\n", "'b'.*'1.250'.*decimals or thousands"),
    "thousands below a title": ("Umfrage\nid;alt;b\n1;a;1.250\n1;b;900\n", "'b'.*or thousands"),
    "thousands beside a list": ('id,b,owns\n1,"1,250","1,3"\n2,900,2\n', "'b'.*or thousands"),
    "round thousands": ("a\tb\n1,5\t1.000\n2\t900\n", "'b'.*'1.000'.*decimals or thousands"),
    "duplicate name": ("a,b,a\n1,2,3\n", "more than one column 'a'"),
    "header only": ("a,b\n", "no rows"),
    "empty": ("", "no rows"),
}


@pytest.mark.parametrize("case_name", INVALID_TEXTS)
def test_read_table_rejects_invalid_text(text_reader, case_name):
    text, message = INVALID_TEXTS[case_name]

    with pytest.raises(ValueError, match=message):
        text_reader(text)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_read_table_requires_utf8(text_reader, encoding):
    with pytest.raises(ValueError, match="Save it as UTF-8"):
        text_reader(CSV, encoding=encoding)


@pytest.mark.parametrize("filename", ["table.xlsx", "table.parquet"])
def test_read_table_rejects_mismatched_extension(text_reader, filename):
    with pytest.raises(ValueError, match=f"Cannot read {filename}.*extension"):
        text_reader(CSV, filename)


def test_read_table_rejects_missing_file_and_unsupported_type(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"):
        read_table(tmp_path / "absent.csv")
    with pytest.raises(TypeError, match="not list"):
        read_table([1, 2])


@settings(derandomize=True, max_examples=20, deadline=None, database=None)
@given(
    st.lists(st.tuples(st.integers(-(10**17), 10**17), st.floats(allow_nan=False)), max_size=6),
    st.sampled_from([(",", "."), ("\t", "."), (";", "."), (";", ","), ("\t", ",")]),
)
def test_read_table_round_trips_numbers_exactly(tmp_path_factory, rows, dialect):
    separator, decimal_mark = dialect
    table = pd.DataFrame([(0, 0.5), *rows], columns=["whole", "real"])
    path = tmp_path_factory.mktemp("numbers") / "table.csv"
    table.to_csv(path, index=False, sep=separator, decimal=decimal_mark)

    assert_frame_equal(read_table(path), table, check_exact=True)


def test_read_table_skips_excel_separator_line(tmp_path):
    path = tmp_path / "table.csv"
    path.write_text("sep=;\na;b\n1;2\n")

    assert read_table(path).to_dict("list") == {"a": [1], "b": [2]}
