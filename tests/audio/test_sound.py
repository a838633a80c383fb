from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch

import framework
from framework.cli import lockstep
from framework.data.processors.base import collate
from tests.support import runs
from tests.support.multimodal import contents, prepared, write_csv
from tests.support.tables import tone, write_sounds

SMALL = ["model=audio_only", "model.audio_encoder.channels=[16,16]", "loggers=null", "env.save_dir=run"]
FORMATS = ("wav", "flac", "ogg", "mp3")


def folder(**arguments):
    return prepared(
        framework.data.AudioFolder, **{"root": "sounds", "model_needs": {"audio": {}, "label": {}}, **arguments}
    )


def ids(builder):
    return {split: [item["id"] for item in items] for split, items in contents(builder).items()}


def test_a_folder_trains_and_any_format_at_any_rate_is_recognised(capsys):
    write_sounds("sounds")
    words = ["dataset=audio_folder", "dataset.root=sounds", "dataset.audio_processor.time_masks=1"]
    assert (
        framework.train(None, [*words, *SMALL, "training.max_epochs=8", "optimizer.lr=0.01"])["test"]["accuracy"] == 1
    )
    model = framework.load_model("run")
    for kind, rate in zip(FORMATS, (8000, 96_000, 22_050, 44_100), strict=True):
        for label, pitch in (("low", 330), ("high", 1530)):
            soundfile.write(f"new.{kind}", np.stack([tone(pitch, rate=rate)] * 2, 1), rate)
            assert model.predict(audio=f"new.{kind}")["label"] == label, kind
    assert model.predict(audio=soundfile.read("new.flac"))["scores"] == pytest.approx(
        model.predict(audio="new.flac")["scores"], abs=1e-3
    )
    assert lockstep.main(["infer", "run", "--audio=new.wav"]) == 0
    assert '"label": "high"' in capsys.readouterr().out


def test_log_mel_features_are_those_of_transformers():
    from transformers import audio_utils

    wave = np.random.default_rng(0).normal(size=4000).astype(np.float32) / 10
    bands = audio_utils.mel_filter_bank(257, 40, 0, 8000, 16_000, mel_scale="htk")
    window = audio_utils.window_function(400, "hann", frame_length=512)
    theirs = audio_utils.spectrogram(
        wave, window, 512, 160, power=2.0, pad_mode="constant", mel_filters=bands, log_mel="log"
    ).T
    ours = framework.data.AudioProcessor(mels=40)((wave, 16_000))["audio"]
    assert np.abs(4 * ours.numpy() - (theirs - theirs.mean())).max() < 1e-3


def test_masks_and_crops_are_for_training_alone():
    process = framework.data.AudioProcessor(max_seconds=0.5, time_masks=2, frequency_masks=2, mask_share=0.4)
    soundfile.write("long.wav", np.random.default_rng(0).normal(size=32_000) / 10, 16_000)
    torch.manual_seed(0)
    plain, again, augmented = (process("long.wav", training)["audio"] for training in (False, False, True))
    assert torch.equal(plain, again)
    assert plain.shape == augmented.shape == (51, 64)
    assert [bool((features == 0).all(axis).any()) for features in (plain, augmented) for axis in (0, 1)] == [
        False,
        False,
        True,
        True,
    ]
    assert not torch.equal(plain[augmented != 0], augmented[augmented != 0])


def test_padding_changes_nothing():
    process, encoder = framework.data.AudioProcessor(), framework.models.AudioConvEncoder(64, [8, 8, 8])
    items = [process((tone(500, seconds), 16_000)) for seconds in (0.01, 0.133, 0.5)]
    alone = torch.cat([encoder(collate([item], [process])).pooled for item in items])
    assert torch.allclose(encoder(collate(items, [process])).pooled, alone, atol=1e-5)


def test_a_pattern_gives_labels_and_splits():
    write_sounds("sounds", name="deep/{label}_ann_{index}.wav")
    builder = folder(pattern="{label}_{speaker}_{index}", splits={"test": "index < 2"}, val_fraction=0)
    assert builder.info()["classes"] == ["high", "low"]
    assert ids(builder)["test"] == [f"deep/{label}_ann_{index}.wav" for label in ("high", "low") for index in (0, 1)]
    Path("sounds/deep/low_ann_3.wav").rename("sounds/deep/low.wav")
    with pytest.raises(framework.DataError, match=r"deep/low\.wav: it is not like"):
        folder(pattern="{label}_{speaker}_{index}")
    with pytest.raises(ValueError, match="splits reads take, which pattern lacks"):
        folder(pattern="{label}_*", splits={"test": "take < 2"})


@pytest.mark.parametrize("pattern", [None, "{label}/*"])
def test_split_folders_are_kept(pattern):
    for split in ("train", "Test"):
        write_sounds(f"sounds/{split}", each=3)
    found = ids(folder(pattern=pattern, val_fraction=0))
    assert {split: {path.partition("/")[0] for path in paths} for split, paths in found.items()} == {
        "train": {"train"},
        "test": {"Test"},
    }


def test_a_flat_folder_asks_for_a_pattern():
    write_sounds("sounds", each=2, name="{label}_{index}.wav")
    with pytest.raises(framework.DataError, match=r"is in no class folder.*set dataset\.pattern"):
        folder()


def test_annotations_have_the_role_audio():
    write_sounds("sounds", each=10)
    rows = [{"file_name": f"{label}\\{n}", "label": label} for label in ("low", "high") for n in range(10)]
    write_csv("sounds/list.csv", rows)
    framework.train(None, ["dataset=annotations", "dataset.train=sounds/list.csv", *SMALL, "training.max_updates=1"])
    assert runs.result("run")["test"]["num_samples"] == 2


def test_empty_and_cut_files_are_named_together():
    write_sounds("sounds", each=2)
    noise = np.random.default_rng(0).normal(size=48_000) / 10
    for kind in FORMATS:
        soundfile.write(path := Path(f"sounds/low/cut.{kind}"), noise, 16_000)
        path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    Path("sounds/high/empty.wav").touch()
    with pytest.raises(framework.DataError) as refusal:
        folder()
    report = str(refusal.value)
    assert "high/empty.wav: it is empty" in report
    assert all("cut short" in report.partition(f"low/cut.{kind}: ")[2].splitlines()[0] for kind in FORMATS)
    soundfile.write("none.wav", np.zeros(0), 16_000)
    with pytest.raises(framework.DataError, match=r"none\.wav \(id 7\) cannot be read as sound: it holds no sound"):
        framework.data.AudioProcessor()("none.wav", sample_id=7)


@pytest.mark.hub
@pytest.mark.parametrize("name", ["facebook/wav2vec2-base-960h", "openai/whisper-tiny"])
def test_pretrained_encoders_give_the_librarys_outputs_from_a_file(name):
    import transformers

    write_sounds("sounds", each=2)
    words = [
        "dataset=audio_folder",
        "dataset.root=sounds",
        "model=audio_only",
        "model/audio_encoder=whisper",
        "env.save_dir=run",
    ]
    words += [f"model.audio_encoder.name={name}", "dataset.val_fraction=0", "dataset.test_fraction=0", "loggers=null"]
    framework.train(
        None,
        [
            *words,
            "training.max_updates=1",
            "training.batch_size=2",
            "optimizer=sgd",
            "optimizer.lr=0",
            "model.lora=true",
        ],
    )
    model, files = framework.load_model("run"), ["short.flac", "long.flac"]
    for file, seconds in zip(files, (0.4, 1.3), strict=True):
        soundfile.write(
            file, tone(440, seconds) + np.random.default_rng(0).normal(size=round(16_000 * seconds)) / 50, 16_000
        )
    process, network = model.processors["audio"], transformers.AutoModel.from_pretrained(name).eval()
    extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
    with torch.no_grad():
        ours = model.module.audio_encoder(collate(list(map(process, files)), [process]))
        for row, file in enumerate(files):
            inputs = extractor(soundfile.read(file)[0], sampling_rate=16_000, return_tensors="pt")
            theirs = (network.encoder if "whisper" in name else network)(**inputs).last_hidden_state[0]
            assert (ours.tokens[row, : len(theirs)] - theirs).abs().max() < 1e-4
            assert int(ours.mask[row].sum()) == pytest.approx(50 * soundfile.info(file).duration, abs=1)
