"""Tables as people and spreadsheets save them."""

import logging
from pathlib import Path

import pandas
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st

import framework
from framework.data.formats.numbers import NumberFormat
from tests.support.multimodal import contents, prepared, write_csv
from tests.support.tables import houses, picture, tone

NEEDS = {"row": {}, "label": {"real": True}}


def table(train="houses.csv", **arguments):
    return prepared(framework.data.Table, **{"train": train, "target": "price", "model_needs": NEEDS, **arguments})


def read(*arguments, **more):
    splits = contents(table(*arguments, **more))
    return {split: [item | {"id": str(item["id"])} for item in items] for split, items in splits.items()}


def kinds(builder):
    return {column["name"]: column["kind"] for column in builder.info()["table_columns"]}


def changed(**columns):
    return [row | {name: change(row[name]) for name, change in columns.items()} for row in houses(60)]


def comma(cell):
    return str(cell).replace(".", ",")


@pytest.fixture
def warnings(monkeypatch):
    found = []
    monkeypatch.setattr(logging.getLogger("lockstep"), "warning", found.append)
    return found


@pytest.mark.parametrize(
    ("rows", "options"),
    [
        (changed(area=comma, tax=comma), {"delimiter": ";"}),
        (changed(area=comma, tax=comma, price=lambda cell: f"{cell:,} €".replace(",", ".")), {"delimiter": ";"}),
        (changed(price=lambda cell: f"${cell:,}"), {}),
        (changed(price=lambda cell: f" ${cell:,.2f} "), {}),
        (changed(price=lambda cell: f"{cell:,}".replace(",", "\u202f")), {"delimiter": "\t"}),
        (changed(price=lambda cell: f"{cell:.5E}"), {}),
        (changed(tax=lambda cell: f"{cell:.0%}"), {}),
        (changed(area=lambda cell: f"{cell} m²"), {}),
        (changed(rooms=lambda cell: cell or "N/A"), {}),
        (changed(rooms=lambda cell: f"{cell}.0" if cell else "?"), {}),
        (changed(town=lambda cell: f" {cell.upper()} "), {}),
        (changed(sold=lambda cell: "{2}.{1}.{0}".format(*cell.split("-"))), {}),
        (changed(sold=lambda cell: "{1}/{2}/20".format(*map(int, cell.split("-")))), {}),
        (changed(sold=lambda cell: f"{pandas.Timestamp(cell):%d-%b-%y}"), {}),
        (changed(sold=lambda cell: f"{pandas.Timestamp(cell):%B %d, %Y}"), {}),
        (changed(sold=lambda cell: f"{cell}T00:00:00Z"), {}),
        ([{"": number, **row} for number, row in enumerate(houses(60))], {}),
    ],
)
def test_other_spellings_give_the_clean_files_samples(rows, options):
    write_csv("houses.csv", houses(60))
    write_csv("other.csv", rows, **options)
    assert read("other.csv") == read()


def test_so_do_other_formats_and_a_spreadsheets_frame():
    write_csv("houses.csv", houses(60))
    frame, clean = pandas.read_csv("houses.csv", parse_dates=["sold"]), read()
    frame.to_parquet("houses.parquet")
    frame.to_json("houses.jsonl", orient="records", lines=True, date_format="iso")
    text = Path("houses.csv").read_text().replace("price", "Price")
    Path("sheet.csv").write_text(f"\ufeffHouses sold,,,,,,\r\n,,,,,,\r\n{text},,,,,,\r\n")
    assert [read(name) == clean for name in ("houses.parquet", "houses.jsonl", "sheet.csv")] == [True] * 3


def test_a_test_file_is_read_by_the_training_files_columns():
    write_csv("houses.csv", houses(60))
    write_csv("same.csv", [dict(reversed(row.items())) for row in changed(area=comma, tax=comma)], delimiter=";")
    splits = read(test="same.csv", val_fraction=0)
    assert splits["test"] == splits["train"]
    write_csv("new.csv", changed(town=lambda cell: "Elm"))
    assert {item["categories"][0] for item in read(test="new.csv")["test"]} == {0}


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([{"size": f"1,{200 + n % 9}", "price": n} for n in range(40)], {}, "dataset.decimal"),
        ([{"size": f"1.{200 + n % 9}", "price": n} for n in range(40)], {"delimiter": ";"}, "dataset.decimal"),
        ([{"size": n % 9, "price": f"1,{200 + n}"} for n in range(40)], {}, "dataset.decimal"),
        (changed(sold=lambda cell: "03/04/2020" if "-03-" in cell else "05/06/2020"), {}, "dataset.day_first"),
        (
            changed(sold=lambda cell: "2020-02-31" if cell == "2020-02-02" else cell),
            {},
            "csv:3: its 'sold' is '2020-02-31'",
        ),
        (changed(area=lambda cell: "about 140" if cell == 138.3 else cell), {}, "csv:2: its 'area' is 'about 140'"),
        (changed(area=lambda cell: "138,3" if cell == 138.3 else cell), {}, "decimal mark"),
        (changed(area=lambda cell: "inf" if cell == 138.3 else cell), {}, "no number"),
        (changed(price=lambda cell: f"{'$€'[cell % 7 == 0]}{cell}"), {}, "the column is in $"),
        (changed(tax=lambda cell: f"{cell:.0%}" if cell < 0.06 else 6), {}, "the column is in %"),
        ([*houses(40), houses(1)[0] | {"id": 99, "town": "Total"}], {}, "csv:42: it looks like a row of totals"),
        (
            [{"version": f"1.{n % 3}", "price": f"101.{500 + n} €"} for n in range(40)],
            {"delimiter": ";"},
            "dataset.decimal",
        ),
        ([row | {"Area": 1} for row in houses(9)], {}, "'area' in 2 spellings"),
    ],
)
def test_what_could_be_misread_is_refused_with_its_cause(rows, options, message):
    write_csv("houses.csv", rows, **options)
    with pytest.raises(framework.DataError) as refusal:
        table()
    assert message in str(refusal.value)


def test_the_named_keys_settle_it():
    write_csv("houses.csv", [{"size": f"1,{200 + n % 9}", "day": "03/04/1970", "price": n} for n in range(40)])
    for decimal, day_first, expected in ((".", True, [1204, 92]), (",", False, [1.204, 62])):
        columns = table(decimal=decimal, day_first=day_first).info()["table_columns"]
        assert [column["centres"][0] for column in columns] == pytest.approx(expected, rel=2e-3)


def test_each_kind_is_found_and_doubts_are_told(warnings):
    Path("a.png").write_bytes(picture(0))
    soundfile.write("a.flac", tone(440), 16_000)
    rows = [
        row
        | {
            "zip": f"0{row['id'] % 9}123",
            "doors": ("2", "4", "5+")[n % 3],
            "order_id": 7000 + 3 * n,
            "cost": row["price"] * 0.9,
        }
        | {
            "code": f"x{n}y",
            "note": f"house {n} has a garden and a view",
            "photo": "a.png" * (n % 2),
            "call": "a.flac" * (n % 5 > 0),
        }
        for n, row in enumerate(houses())
    ]
    write_csv("houses.csv", rows)
    everything = NEEDS | {"text": {}, "image": {"size": 8}, "audio": {}}
    with pytest.raises(framework.DataError, match=r"(?s)give the target away \(1\).*'cost'"):
        table(model_needs=everything)
    warnings.clear()
    builder = table(model_needs=everything, kinds={"cost": "number"})
    assert kinds(builder) == {
        **dict.fromkeys(("area", "rooms", "tax", "cost"), "number"),
        **dict.fromkeys(("town", "zip", "doors"), "category"),
        **{"sold": "date", "note": "text", "photo": "image", "call": "audio"},
    }
    assert all(item.keys() >= {"image", "audio", "input_ids", "numbers"} for item in contents(builder)["val"])
    told = {text.split("'")[1]: text for text in warnings if text.startswith("The column")}
    assert told.keys() == {"zip", "doors", "order_id", "code"}
    assert ["id" in told["order_id"], "'5+'" in told["doors"]] == [True] * 2
    warnings.clear()
    named = {"zip": "number", "rooms": "category", "cost": "number", "doors": "category"}
    with pytest.raises(framework.DataError, match=r"(?s)cannot read \(3\).*'note'.*text_encoder.*'photo'.*'call'"):
        table(kinds=named, ignore=["code", "order_id"])
    overruled = table(kinds=named, ignore=["code", "order_id", "note", "photo", "call"])
    assert (kinds(overruled)["zip"], kinds(overruled)["rooms"]) == ("number", "category")
    assert not warnings


def test_a_category_that_gives_a_class_away_is_refused_until_the_config_names_it():
    write_csv("houses.csv", [row | {"county": row["town"][::-1]} for row in houses()])
    classify = {"target": "town", "model_needs": {"row": {}, "label": {}}}
    with pytest.raises(framework.DataError, match=r"(?s)give the target away \(1\).*dataset.ignore=\[county\]"):
        table(**classify, ignore=["price", "sold"])
    assert "county" in kinds(table(**classify, ignore=["price", "sold"], kinds={"county": "category"}))
    assert "county" not in kinds(table(**classify, ignore=["price", "sold", "county"]))


def test_rules_choose_the_splits():
    write_csv("houses.csv", rows := houses())
    splits = read(splits={"test": "id % 5 == 0", "val": "not id % 5 == 0 and (Town in ['ash'] or sold >= '2020/12/1')"})
    assert [int(item["id"]) for item in splits["test"]] == list(range(0, 200, 5))
    assert [int(item["id"]) for item in splits["val"]] == [
        row["id"] for row in rows if row["id"] % 5 and (row["town"] == "Ash" or row["sold"] >= "2020-12")
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"splits": {"test": "__import__('os').getcwd() == 1"}}, "cannot be read"),
        ({"splits": {"test": "id = 5"}}, "cannot be read"),
        ({"splits": {"test": "town == Ash"}}, "has no column 'ash'. Put text in quotes"),
        ({"splits": {"test": "town > 3"}}, "town is Ash"),
        ({"splits": {"test": "area > 900"}}, "nothing goes to the test split"),
        ({"splits": {"test": "id < 9", "val": "id < 5"}}, "both val and test"),
        ({"splits": {"test": "sold > '01/02/2020'"}}, "Write the year first"),
        ({"target": "prize"}, "Did you mean 'price'"),
        ({"ignore": ["twon"]}, "Did you mean 'town'"),
        ({"kinds": {"town": "number"}}, "its 'town' is 'Ash'"),
    ],
)
def test_mistakes_in_the_config_are_named(arguments, message):
    write_csv("houses.csv", houses(20))
    with pytest.raises((framework.LockstepError, ValueError), match=message):
        table(**arguments)


def test_a_rule_sees_codes_and_a_region_called_na(warnings):
    rows = [{"zip": f"0106{n % 4}", "region": ("NA", "EU")[n % 2], "price": n * 37 % 11} for n in range(40)]
    write_csv("houses.csv", rows)
    sizes = [
        len(table(splits={"test": rule}).load("test"))
        for rule in ("region != 'EU'", "region == 'NA'", "zip in ['01061']")
    ]
    assert sizes == [20, 20, 10]
    write_csv("other.csv", rows[::-1])
    table(test="other.csv")
    assert not [text for text in warnings if "also trained on" in text]


@given(st.decimals(-(10**9), 10**9, places=2), st.sampled_from([",.", ".,", " ,", "'.", "\u00a0,"]))
def test_a_number_is_read_back_from_each_convention(number, marks):
    text = f"{number:,}".translate(str.maketrans(",.", marks))
    assert NumberFormat(marks[1]).read(text) == float(number)
