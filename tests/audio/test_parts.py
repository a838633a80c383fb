"""Which part of a recording a row means, and how much of it the model hears."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
import soundfile

import framework
from tests.support.multimodal import contents, prepared, write_csv, write_json_lines

RATE = 8000
WHOLE = {"model_needs": {"audio": {}}, "val_fraction": 0, "test_fraction": 0}


def record(name="a.wav", seconds=2, seed=0):
    soundfile.write(name, 0.2 * np.random.default_rng(seed).normal(size=int(seconds * RATE)), RATE)


def expected(start, end):
    cut = soundfile.read("a.wav", start=int(start * RATE), stop=int(end * RATE), dtype="float32")
    return framework.data.AudioProcessor()(cut)["audio"].tolist()


def heard(rows, kind=None, **arguments):
    write_json_lines("rows.jsonl", [{"audio_filepath": "a.wav"} | row for row in rows])
    return [item["audio"] for item in contents(prepared(kind, train="rows.jsonl", **WHOLE | arguments))["train"]]


@pytest.mark.parametrize("kind", [framework.data.Annotations, framework.data.Shards])
def test_a_row_with_an_offset_is_that_part_of_its_file(kind):
    record()
    rows = [{"offset": 0.5, "duration": 0.25}, {"offset": 1.5, "duration": 0.55}, {"offset": 1}, {"duration": 1.2}]
    assert heard(rows, kind) == [expected(0.5, 0.75), expected(1.5, 2), expected(1, 2), expected(0, 2)]
    assert heard(rows[:1], kind, columns={"start": None}) == [expected(0, 2)]


def test_other_names_of_a_part_are_read_or_asked_for():
    record()
    assert heard([{"onset": 0.5, "offset": "0,75"}]) == [expected(0.5, 0.75)]
    rows = [{"Start": 0, "End": 1}, {"Start": 1, "End": 1.5}]
    assert heard(rows[1:]) == [expected(0, 2)]  # As in UrbanSound8K, whose files have been cut already.
    with pytest.raises(framework.DataError, match=r"(?s)dataset\.columns\.start.*differ in 'Start'"):
        heard(rows)
    assert heard(rows, columns={"start": "start", "end": "end"}) == [expected(0, 1), expected(1, 1.5)]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"offset": 500, "duration": 250}, "lasts 2 seconds, and a row names a part up to second 750"),
        ({"offset": "#N/A"}, "its start is '#N/A', and must be a number of seconds"),
        ({"offset": "00:01"}, "its start is '00:01', and must be a number of seconds"),
        ({"offset": 1, "duration": 0}, "lasts 0 seconds"),
    ],
)
def test_a_part_that_the_file_lacks_is_refused(row, message):
    record()
    write_json_lines("rows.jsonl", [{"audio": "a.wav"} | own for own in (row, {"offset": 0, "duration": 1})])
    with pytest.raises(framework.DataError, match=message):
        prepared(train="rows.jsonl", **WHOLE)


def test_parts_of_one_recording_stay_together_and_are_no_copies():
    for number in range(30):
        record(f"{number}.wav", 0.2, number)
    for name, offsets in (("first", [0]), ("second", [0.1]), ("both", [0, 0.1])):
        write_csv(
            f"{name}.csv", [{"audio": f"{n}.wav", "offset": own, "duration": 0.1} for n in range(30) for own in offsets]
        )
    splits = contents(prepared(train="both.csv", **WHOLE | {"val_fraction": 0.3}))
    train, val = ({item["id"] // 2 for item in splits[name]} for name in ("train", "val"))
    assert val
    assert train.isdisjoint(val)
    assert not prepared(train="first.csv", val="second.csv", **WHOLE).split_shares()["val"]


def test_the_share_of_sounds_that_are_cut_is_given_or_refused():
    def shares(**arguments):
        processor = framework.data.AudioProcessor(**arguments)
        return prepared(train="rows.csv", audio_processor=processor, **WHOLE).split_shares()["train"]

    record(seconds=40)
    write_csv("rows.csv", [{"audio": "a.wav", "offset": 0, "duration": own} for own in (1, 2, 30.1, 40)])
    assert shares() == {"cut_sound_share": 0.25}
    write_csv("rows.csv", [{"audio": "a.wav"}])
    with pytest.raises(framework.ConfigError, match=r"max_seconds: about 100% .* cut at 30 seconds"):
        shares()
    assert (shares(max_seconds=30), shares(max_seconds=40)) == ({"cut_sound_share": 1}, {})


def test_a_hugging_face_dataset_with_sound_is_read():
    import datasets

    record()
    Path("sounds").mkdir()
    schema = datasets.Features({"audio": datasets.Audio()}).arrow_schema
    rows = [{"audio": {"bytes": Path("a.wav").read_bytes(), "path": "a.wav"}}]
    pyarrow.parquet.write_table(pa.Table.from_pylist(rows, schema), "sounds/train.parquet")
    builder = prepared(framework.data.HuggingFace, name="sounds", **WHOLE)
    assert contents(builder)["train"][0]["audio"] == expected(0, 2)
