import json
from pathlib import Path

import numpy as np
import pytest
import soundfile

import framework
from framework.data import Transcripts
from framework.models import SpeechRecognizer
from framework.tasks import SpeechRecognition
from tests.support import speech
from tests.support.multimodal import write_csv, write_json_lines


@pytest.fixture(scope="module")
def needs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recognisers")
    speech.save_ctc(folder / "ctc")
    speech.save_whisper(folder / "whisper")
    return {name: SpeechRecognizer.data_needs(str(folder / name), window=2) for name in ("ctc", "whisper")}


def load(needs, path, **options):
    """Return the samples of each split."""
    dataset = Transcripts(task=SpeechRecognition(), train=path, model_needs=needs, data_dir="data", **options)
    dataset.prepare_data()
    splits = {name: dataset.load(name) for name in ("train", "val", "test")}
    return {name: [own.sample(index) for index in range(len(own))] for name, own in splits.items() if own}


def names(samples):
    return {sample["audio"].file.name for sample in samples}


def test_manifests_are_read_under_the_names_that_people_use(needs):
    rows, whole = speech.write_manifest("train.csv", 4), {"val_fraction": 0, "test_fraction": 0}
    nemo = [{"audio_filepath": row["audio"], "duration": 9, "text": row["text"]} for row in rows]
    write_json_lines("nemo.json", nemo)
    Path("clips").symlink_to("speech")
    lines = [f"x\t{Path(row['audio']).name}\t7\t{row['text']}" for row in rows]
    Path("voice.tsv").write_text("\r\n".join(["client_id\tpath\tsentence_id\tsentence", *lines, ""]))
    write_csv("own.csv", [{"Take": row["audio"], "Words": row["text"], "text": "other"} for row in rows])
    expected = [(Path(row["audio"]).name, None, row["text"]) for row in rows]
    for path, columns in (("nemo.json", {}), ("voice.tsv", {}), ("own.csv", {"audio": "take", "text": "Words"})):
        found = load(needs["ctc"], path, columns=columns, **whole)["train"]
        assert [(own["audio"].file.name, own["audio"].duration, own["text"]) for own in found] == expected


def test_a_part_is_heard_in_one_channel_at_the_models_rate(needs):
    wave = speech.sound(12, rate=44_100)
    soundfile.write("talk.flac", np.stack([wave, wave], 1), 44_100)
    write_json_lines("a.jsonl", [{"audio": "talk.flac", "offset": n, "duration": 0.8, "text": "go"} for n in range(12)])
    splits = load(needs["ctc"], "a.jsonl")
    assert list(map(len, splits.values())) == [10, 1, 1]  # One file could not be divided.
    task, sample = SpeechRecognition(needs["ctc"]["speech"]), splits["val"][0]
    first = round(sample["audio"].start * 44_100)
    cut = {"audio": (wave[first : first + 35_280], 44_100)}
    heard, expected = (task.encode(own)["sound"][0]["input_values"] for own in (sample, cut))
    assert heard.shape == (1, 12_800)
    assert (heard - expected).abs().max() < 1e-3
    write_csv("b.csv", [{"audio": "talk.flac", "begin": n, "text": "go"} for n in range(3)])
    with pytest.raises(framework.DataError, match="rows with one sound differ in 'begin'"):
        load(needs["ctc"], "b.csv")
    assert load(needs["ctc"], "b.csv", columns={"start": "begin"}, skip_long=True)["val"][0]["audio"].start < 3


def test_times_count_where_only_a_late_row_has_them():
    soundfile.write("a.wav", speech.sound(1), 16_000)
    write_json_lines("a.jsonl", [*[{"audio": "a.wav"}] * 1000, {"audio": "a.wav", "offset": 0.5, "duration": 0.25}])
    *_, (_, last) = SpeechRecognition().read_file(Path("a.jsonl"))
    assert (last["audio"].start, last["audio"].duration) == (0.5, 0.25)


def test_whole_speakers_are_held_out(needs):
    speakers = {Path(row["audio"]).name: row["speaker"] for row in speech.write_manifest("train.csv", 40)}
    splits = [{speakers[name] for name in names(own)} for own in load(needs["ctc"], "train.csv").values()]
    assert list(map(len, splits)) == [16, 2, 2]


@pytest.mark.parametrize(
    ("model", "too_long"), [("ctc", "CTC needs 59 frames for it, and 0.7 seconds give 34"), ("whisper", "at most 20")]
)
def test_all_bad_rows_are_reported_together(needs, model, too_long):
    rows = speech.write_manifest("train.csv", 8)
    soundfile.write("long.wav", speech.sound(3), 16_000)
    changes = [{"text": ""}, {"text": " ... "}, {"text": "o" * 30}, {"audio": "gone.wav"}, {"audio": "long.wav"}]
    changes += [{"offset": 5}, {"offset": "soon"}, {}]
    write_json_lines("bad.jsonl", [row | change for row, change in zip(rows, changes, strict=True)])
    with pytest.raises(framework.DataError, match="have 7 problems") as raised:
        load(needs[model], "bad.jsonl", val_fraction=0, test_fraction=0)
    lines = {line.split(":")[1]: line for line in str(raised.value).splitlines() if line.startswith("  bad.jsonl:")}
    causes = ["is ''", "is ' ... '", too_long, "gone.wav", "lasts 3 seconds, and the window 2", "second 5", "'soon'"]
    assert [cause in lines[str(number)] for number, cause in enumerate(causes, 1)] == [True] * 7
    Path("none.json").write_text(json.dumps([{"audio": "long.wav", "words": "go"}]))
    with pytest.raises(framework.DataError, match="no 'text', only audio, words"):
        load(needs[model], "none.json")


def test_a_long_recording_is_left_out_of_training_on_request_and_is_always_scored(needs):
    soundfile.write("long.wav", speech.sound(3), 16_000)
    long = {"audio": "long.wav", "text": "go " * 30}
    write_json_lines("train.jsonl", [*speech.write_manifest("train.csv", 3), long])
    write_json_lines("val.jsonl", [long])
    splits = load(needs["whisper"], "train.jsonl", val="val.jsonl", skip_long=True)
    assert (names(splits["train"]), names(splits["val"])) == ({"0.wav", "1.wav", "2.wav"}, {"long.wav"})
    item = SpeechRecognition(needs["whisper"]["speech"]).encode(splits["val"][0])
    assert (item["sound"][0]["input_features"].shape[-1], item["target_lengths"]) == (300, 0)
