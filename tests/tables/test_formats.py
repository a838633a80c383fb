"""Spreadsheets, packed files and Parquet folders give the samples of a clean CSV file."""

import io
import zipfile
from pathlib import Path

import openpyxl
import pandas as pd
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import framework
from framework.data.checks.problems import Origin, Problems
from framework.data.formats.delimited import delimited_records, find_header
from framework.data.formats.layout import Layout
from framework.tasks.tabular.plain_csv import plain_blocks
from tests.support.multimodal import contents, prepared, write_csv
from tests.support.tables import houses


def read(train, **arguments):
    needs = {"row": {}, "label": {"real": True}}
    builder = prepared(framework.data.Table, train=train, target="price", model_needs=needs, **arguments)
    return {
        split: {str(item.pop("id")): item for item in items} for split, items in contents(builder).items()
    }  # By id, since a folder has its rows in another order.


@pytest.fixture
def frame():
    write_csv("houses.csv", houses(60))
    return pd.read_csv("houses.csv", parse_dates=["sold"])


def test_each_format_gives_the_same_samples(frame):
    frame.to_excel("houses.xlsx", index=False, startrow=2)
    book = openpyxl.load_workbook("houses.xlsx")
    book.active["A1"] = "Houses sold"
    book.create_sheet("Empty")
    book.save("houses.xlsx")
    frame.to_csv("houses.csv.zip", index=False)
    with zipfile.ZipFile("houses.csv.zip", "a") as archive:
        archive.writestr("__MACOSX/._houses.csv", "")
    frame.to_parquet("parts", partition_cols=["town"])
    Path("parts/_SUCCESS").touch()
    clean = read("houses.csv")
    assert [name for name in ("houses.xlsx", "houses.csv.zip", "parts") if read(name) != clean] == []


def test_annotations_are_read_from_them_too():
    frame = pd.DataFrame({"text": ["one", "two", "007"], "label": ["a", "b", "a"]})
    frame.to_excel("rows.xlsx", index=False)
    frame.to_csv("rows.csv.zip", index=False)
    frame.to_parquet("parts", partition_cols=["label"])
    for name in ("rows.xlsx", "rows.csv.zip", "parts"):
        builder = prepared(train=name, model_needs={"text": {}, "label": {}}, val_fraction=0, test_fraction=0)
        assert {item["text"]: item["targets"] for item in contents(builder)["train"]} == {"one": 0, "two": 1, "007": 0}


def test_files_that_hold_several_tables_are_refused(frame):
    with pd.ExcelWriter("two.xlsx") as writer:
        frame[:9].to_excel(writer, sheet_name="Old", index=False)
        frame.to_excel(writer, sheet_name="New", index=False)
    with zipfile.ZipFile("two.csv.zip", "w") as archive:
        archive.write("houses.csv", "train.csv")
        archive.write("houses.csv", "test.csv")
    Path("parts").mkdir()
    for name in ("train-00000.parquet", "test-00000.parquet"):
        frame.to_parquet(f"parts/{name}")
    for name, cause in (("two.xlsx", "dataset.sheet"), ("two.csv.zip", "must hold one"), ("parts", "several splits")):
        with pytest.raises(framework.DataError, match=cause):
            read(name)
    assert read("two.xlsx", sheet="New") == read("houses.csv")


def test_a_merged_cell_holds_its_value_in_each_of_its_rows(frame):
    frame.sort_values("town").set_index(["town", "id"]).to_excel("merged.xlsx")
    assert openpyxl.load_workbook("merged.xlsx").active.merged_cells.ranges
    assert read("merged.xlsx") == read("houses.csv")


def test_the_parts_of_a_folder_may_store_a_column_in_different_types(frame):
    """pandas writes whole numbers as real ones where a part has a gap, and a column of gaps with no type."""
    frame["town"] = frame.town.astype(object).where(frame.id >= 5, None)
    frame.to_csv("houses.csv", index=False)
    Path("parts").mkdir()
    frame[:5].astype({"rooms": int}).assign(town=None).to_parquet("parts/0.parquet", index=False)
    frame[5:].to_parquet("parts/1.parquet", index=False)
    assert read("parts") == read("houses.csv")


def test_a_zip_is_read_by_the_name_of_the_file_in_it(frame):
    with zipfile.ZipFile("archive.zip", "w") as archive:
        archive.write("houses.csv")
    assert read("archive.zip") == read("houses.csv")


def score(cells):
    return 1 + (cells == ["a", "b"])


def by_arrow(text, quotes):
    header = find_header(io.StringIO(f"a,b\n{text}"), score)
    if (blocks := plain_blocks(io.StringIO(text), header, quotes)) is None:
        return None
    return [pair for block in blocks for pair in zip(block.places.tolist(), block.records(), strict=True)]


CELLS = st.sampled_from(
    ["", "1", "é ", "b", "a", " x", '"x,y"', '"say ""no"""', '" "', '"x"y', 'x"', '"\n"', "\t", "NA"]
)


@settings(max_examples=300, deadline=None)
@given(
    st.lists(st.tuples(CELLS, CELLS).map(",".join) | CELLS, max_size=3).map("\n".join), st.sampled_from([None, False])
)
@example("1,2\n\n,\n3,4\n\n", None)
def test_arrow_reads_only_what_the_csv_module_reads_alike(text, quotes):
    if (found := by_arrow(text, quotes)) is not None:
        file, problems = io.StringIO(f"a,b\n{text}"), Problems("the rows")
        assert found == list(delimited_records(file, score, quotes, Layout(Origin("a.csv")), problems))
        assert not len(problems)


def test_arrow_reads_an_ordinary_file_and_counts_its_lines_across_blocks(monkeypatch):
    monkeypatch.setattr("framework.tasks.tabular.plain_csv.MAX_ROW", 24)
    assert by_arrow('1,"x,y"\n\n' * 3, None) == [(line, {"a": "1", "b": "x,y"}) for line in (2, 4, 6)]
