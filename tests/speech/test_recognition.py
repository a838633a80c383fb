import json
import runpy
import shutil
import sys
from pathlib import Path
from unittest import mock

import jiwer
import numpy as np
import pytest
import soundfile
import torch
import transformers
from starlette.testclient import TestClient

import framework
from framework.cli import lockstep
from framework.data.processors.audio_io import wave_of
from framework.inference.server.app import create_app
from framework.inference.server.limits import Limits
from framework.models import SpeechRecognizer
from framework.step.transfer import to_device
from framework.tasks import SpeechRecognition
from framework.tasks.speech.metrics import normalized
from tests.support import runs, speech
from tests.support.multimodal import write_csv
from tests.support.processes import BIN
from tests.support.warm_train import MODEL_LIBRARIES, shared

ASR = "automatic-speech-recognition"
FAST = ["optimizer.lr=1e-2", "generation.num_beams=2"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recognisers")
    speech.save_whisper(folder / "whisper")
    speech.save_whisper(folder / "english", is_multilingual=False)
    speech.save_ctc(folder / "ctc")
    speech.save_ctc(folder / "base", has_head=False)
    speech.save_ctc(folder / "bert", has_head=False, model_type="wav2vec2-bert")
    speech.save_ctc(folder / "data2vec", model_type="data2vec-audio")
    return folder


@pytest.fixture(autouse=True)
def rows(saved, tmp_path):
    for model in saved.iterdir():
        (tmp_path / model.name).symlink_to(model)
    return speech.write_manifest(tmp_path / "train.csv", 12)


def built(name, texts=(), **options):
    task = SpeechRecognition(SpeechRecognizer.data_needs(name, **options)["speech"])
    info = task.learn(texts, trains=True)
    return task, SpeechRecognizer(
        name, **options, **{key: info[key] for key in info.keys() - {"characters", "answer_room", "is_fine_tuned"}}
    )


def batch_of(task, *samples):
    items = [task.encode({"audio": (speech.sound(length), 16_000), "text": text}) for length, text in samples]
    return task.collate([item | {"seed": item["samples"]} for item in items])


def baseline(name, waves, *more):
    """Return the untrained model's transcripts of those sounds, as files."""
    for number, wave in enumerate(waves):
        soundfile.write(f"{number}.wav", wave, 16_000, "FLOAT")
    write_csv("new.csv", [{"audio": f"{number}.wav"} for number in range(len(waves))])
    words = ["task=speech_recognition", f"model.name={name}", "dataset.train=null", "dataset.test=new.csv"]
    run = framework.train(None, [*words, "run_type=predict", *more])
    (path,) = Path(run.save_dir).rglob("test.jsonl")
    return [row["text"] for row in runs.json_lines(path)]


def piped(name, waves, **options):
    pipeline = transformers.pipeline(ASR, name, device="cpu")
    is_whisper, window = pipeline.model.config.is_encoder_decoder, getattr(pipeline.feature_extractor, "n_samples", 0)
    timed = [{"return_timestamps": True} if is_whisper and len(wave) > window else {} for wave in waves]
    return [pipeline(wave, **own, **options)["text"].strip() for wave, own in zip(waves, timed, strict=True)]


@pytest.mark.parametrize("name", ["whisper", "english", "ctc"])
def test_an_untrained_model_gives_the_pipelines_transcripts_of_short_and_long_sounds(name):
    waves = [speech.sound(seconds, seed) for seed, seconds in enumerate([0.5, 2, 1.2, 4.71])]
    found = baseline(name, waves, "model.window=2", *(["generation.num_beams=1"] if name == "english" else []))
    assert found == piped(name, waves, **{"ctc": {"chunk_length_s": 2}, "english": {"num_beams": 1}}.get(name, {}))
    assert len(set(found)) > 1


@pytest.mark.hub
@pytest.mark.parametrize("name", ["openai/whisper-tiny", "facebook/wav2vec2-base-960h"])
def test_published_models_give_the_pipelines_transcripts(name):
    waves = [speech.sound(seconds, seed) for seed, seconds in enumerate([1, 2.5])]
    options = {"max_new_tokens": 6} if "whisper" in name else {}
    assert baseline(name, waves, "generation.max_new_tokens=6") == piped(name, waves, **options)
    if "wav2vec2" in name:  # Tones give it little to write, and its checkpoint lacks the weight that SpecAugment uses.
        task, model = built(name, ["It's me."])
        batch = batch_of(task, (1, "It's me."))
        assert model(batch)["token_loss"].isfinite()
        library = transformers.AutoModelForCTC.from_pretrained(name)
        expected = library(**batch["sound"][0][0], labels=torch.tensor([task.tokenizer("IT'S ME").input_ids])).loss
        assert torch.isclose(model.eval()(batch)["token_loss"], expected)


@pytest.mark.parametrize(
    ("name", "options", "prefix"),
    [
        ("whisper", {"language": "German", "task": "translate"}, ["de", "translate"]),
        ("whisper", {}, None),
        ("english", {"language": "en"}, []),
    ],
)
def test_whisper_is_trained_on_the_tokens_from_which_it_generates(name, options, prefix):
    (task, model), given = built(name, **options), []
    batch = batch_of(task, (1, "go to"))
    watch = lambda _, __, named: given.append(named["input_ids"][0].tolist())  # noqa: E731
    model.network.get_decoder().register_forward_pre_hook(watch, with_kwargs=True)
    loss = model(batch)["token_loss"]
    trained = given[-1]
    given.clear()
    model.network.generate(**batch["sound"][0][0], max_new_tokens=1)
    start, tokens = given[-1], task.tokenizer.convert_ids_to_tokens(trained)
    assert trained[: len(start)] == start
    assert tokens[len(start) - 1 :] == ["<|notimestamps|>", "Ġg", "o", "Ġt", "o"]
    assert prefix is None or tokens[1 : len(start) - 1] == [f"<|{own}|>" for own in prefix]
    labels = torch.tensor([[-100] * (len(start) - 1) + batch["targets"][0].tolist()])
    theirs = model.network(**batch["sound"][0][0], decoder_input_ids=torch.tensor([trained]), labels=labels).loss
    assert torch.isclose(loss, 5 * theirs)


def test_a_fine_tuned_whisper_hears_all_of_a_long_sound_in_pieces_that_end_in_its_pauses():
    spoken = [speech.sound(seconds, seed) for seed, seconds in enumerate([1.3, 1.1, 1.5])]
    pause, model = np.zeros(1600, np.float32), framework.load_model(speech.train("whisper", *FAST).save_dir)
    pieces = [np.concatenate(own) for own in ([spoken[0], pause], [pause, spoken[1], pause], [pause, spoken[2]])]
    (whole,), apart = (
        model.batch([{"audio": (own, 16_000)} for own in waves])["sound"]
        for waves in ([np.concatenate(pieces)], pieces)
    )
    assert all(ours["input_features"].equal(own["input_features"]) for ours, (own,) in zip(whole, apart, strict=True))


def test_a_split_of_only_long_recordings_has_error_rates_and_no_loss():
    soundfile.write("long.wav", speech.sound(3), 16_000)
    write_csv("long.csv", [{"audio": "long.wav", "text": "go"}])
    words = ["task=speech_recognition", "model.name=ctc", "model.window=2", "dataset.train=null"]
    found = framework.train(None, [*words, "dataset.test=long.csv", "run_type=test"])["test"]
    assert found.keys() == {"wer", "cer", "num_samples"}


def test_settings_that_a_model_cannot_serve_are_refused():
    for name, options, message in [
        ("whisper", {"language": "germn"}, "no language 'germn'.*german"),
        ("english", {"language": "de"}, "only transcribes English"),
        ("whisper", {"window": 3}, "at most 2 seconds"),
        ("ctc", {"language": "de"}, "only for Whisper"),
    ]:
        with pytest.raises(framework.ConfigError, match=message):
            SpeechRecognizer.data_needs(name, **options)
    with pytest.raises(framework.ConfigError, match=r"untrained weights.*lm_head"):
        speech.train("base", "run_type=val")


@pytest.mark.parametrize("name", ["ctc", "bert", "data2vec", "whisper"])
def test_a_samples_loss_does_not_depend_on_its_batch_in_training(name):
    samples = [(0.6, "go"), (1.9, "one two"), (1, "three")]
    config = {"apply_spec_augment": True} if name == "whisper" else None
    task, model = built(name, [text for _, text in samples], config=config)
    alone = sum(model(batch_of(task, sample))["token_loss"] for sample in samples)
    assert torch.isclose(model(batch_of(task, *samples))["token_loss"], alone, rtol=1e-6)
    assert not torch.isclose(model.eval()(batch_of(task, *samples))["token_loss"], alone, rtol=1e-6)


def test_a_ctc_vocabulary_keeps_its_case_and_its_scores_and_gains_what_it_lacks():
    (plain, before), (task, model) = built("ctc", ["It's “one”, two!"]), built("ctc", ["Café no. 5"])
    assert (plain.characters, task.characters) == ([], ["5", "É"])
    batch = batch_of(task, (1, "Café no. 5"))
    assert "".join(task.tokenizer.convert_ids_to_tokens(batch["targets"][0])) == "CAFÉ|NO|5"
    ours, theirs = (own.eval().network(**batch["sound"][0][0]).logits.argmax(-1) for own in (model, before))
    assert ours.equal(theirs)
    library = model.network(**batch["sound"][0][0], labels=batch["targets"]).loss
    assert torch.isclose(model(batch)["token_loss"], library)


@pytest.mark.parametrize(
    ("name", "more"),
    [
        ("whisper", ["model.language=de"]),
        pytest.param("whisper", ["model.lora.r=2", "model.window=1", "dataset.skip_long=true"], marks=pytest.mark.slow),
        ("ctc", ["model.lora.r=2", "model.window=2"]),
        ("base", ["model.window=2"]),
    ],
)
def test_an_export_gives_the_answer_of_predict(name, more, rows, capsys):
    write_csv("train.csv", [row | {"text": f"{row['text']} é"} for row in rows])
    run = speech.train(name, *FAST, *more).save_dir
    model = framework.load_model(run)
    wave = speech.sound(4.3, rate=8000)
    soundfile.write("long.wav", np.stack([wave, wave], 1), 8000)
    expected = [row["text"] for row in model.predict_batch([{"audio": "speech/1.wav"}, {"audio": "long.wav"}])]
    assert all(expected)
    for format in ["transformers", "peft"] if "lora" in more[0] else ["transformers"]:
        assert lockstep.main(["export", str(run), "--format", format, "--to", format]) == 0
        capsys.readouterr()
        for path in ("speech/1.wav", "long.wav"):
            with mock.patch.object(sys, "argv", ["example.py", path]):
                runpy.run_path(f"{format}/example.py", run_name="__main__")
        assert capsys.readouterr().out == "".join(f"{text}\n" for text in expected)
    window = [word for word in more if "window" in word]
    assert (
        baseline("transformers", [wave_of("speech/1.wav", 16_000), wave_of("long.wav", 16_000)], FAST[1], *window)
        == expected
    )


def test_a_run_is_scored_shown_and_served(capsys):
    run = speech.train("base", *FAST, "env.save_dir=run")
    again = framework.train("run/config.yaml", ["run_type=test"])
    assert again["test"] == run["test"]
    write_csv("other.csv", [{"audio": "speech/0.wav", "text": "Black jazz"}])
    other = ["dataset.train=null", "dataset.test=other.csv", "run_type=predict", "checkpoint.init_from=run"]
    (path,) = Path(speech.train("base", *other).save_dir).rglob("test.jsonl")
    assert runs.json_lines(path)[0]["text"] == framework.load_model("run").predict(audio="speech/0.wav")["text"]
    assert lockstep.main(["report", "run"]) == 0
    page = Path("run/report.html").read_text()
    assert "<audio controls" in page
    assert "word errors" in page
    (path,) = Path("run").rglob("predictions/*.jsonl")
    said, heard = zip(*((row["references"][0], row["text"]) for row in runs.json_lines(path)), strict=True)
    assert run[path.stem]["cer"] == jiwer.cer(list(map(normalized, said)), list(map(normalized, heard)))

    model, (wave, rate) = framework.load_model("run"), soundfile.read("speech/6.wav")
    Path("parts.jsonl").write_text(json.dumps({"audio_filepath": "speech/6.wav", "offset": 0.25, "duration": 0.5}))
    capsys.readouterr()
    assert lockstep.main(["infer", "run", "--file", "parts.jsonl"]) == 0
    assert json.loads(capsys.readouterr().out) == {"id": 0, **model.predict(audio=(wave[4000:12_000], rate))}
    assert isinstance(model.predict(audio=(wave[:9], rate))["text"], str)
    soundfile.write("hours.flac", np.zeros(3700 * 100), 100)
    with TestClient(create_app(model, 4, Limits(), {})) as client:
        answer = client.post("/predict", files={"audio": Path("speech/6.wav").read_bytes()})
        assert answer.json() == model.predict(audio="speech/6.wav")
        assert client.post("/predict", files={"audio": Path("hours.flac").read_bytes()}).status_code == 413
        assert client.post("/predict", files={"audio": b"no sound"}).status_code == 400
        assert client.get("/v1/models").json()["data"] == []


@pytest.mark.slow
def test_verify_passes_for_a_ctc_model(start):
    """That of Whisper is tried with the shipped experiments."""
    words = speech.words("ctc", "training.micro_batch_size=2")
    command = start(shared(*MODEL_LIBRARIES).python, BIN / "lockstep", "verify", "--updates=4", *words)
    assert "2 processes, interrupted 0 0 ok" in " ".join(command.expect(0).split())


@pytest.mark.slow
@pytest.mark.ranks
@pytest.mark.parametrize(("name", "backend"), [("whisper", "fsdp"), ("base", "ddp")])
def test_two_workers_report_the_rates_of_one(start, name, backend):
    soundfile.write("long.wav", speech.sound(4.5), 16_000)
    write_csv("val.csv", [*speech.write_manifest("val.csv", 4, 12), {"audio": "long.wav", "speaker": "", "text": "go"}])
    words = speech.words(name, *FAST, "dataset.val=val.csv", "model.window=2", "training.micro_batch_size=2")
    words.append("training.batch_size=3")  # The workers get different numbers of samples.
    two = ["launcher.nproc_per_node=2", f"backend={backend}", "env.save_dir=two"]
    start(shared(*MODEL_LIBRARIES).python, BIN / "train", *words, *two).expect(0)
    found = runs.result("two")["val"]
    assert found == pytest.approx(framework.train(None, words)["val"], rel=1e-4)
    same = framework.train(None, [*words, "run_type=val", "checkpoint.init_from=two"])
    assert found == pytest.approx(same["val"], rel=1e-6)
    if backend == "fsdp":
        layers = ["backend.shard_modules=[WhisperEncoderLayer]", "backend.activation_checkpointing=true"]
        layers.append("env.save_dir=layers")
        refusal = start(shared(*MODEL_LIBRARIES).python, BIN / "train", *words, *two[:2], *layers).expect(2)
        assert "backend.shard_modules: makes all workers gather" in " ".join(refusal.split())
        alone = framework.train(None, [*words, "backend=fsdp", *layers, "env.save_dir=alone"])
        assert found["loss"] == pytest.approx(alone["val"]["loss"], rel=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["whisper", "ctc"])
def test_a_gpu_gives_the_loss_of_a_cpu(name):
    task, model = built(name)
    batch = batch_of(task, (0.6, "go"), (1.9, "one two"))
    expected = model.eval()(batch)["token_loss"]
    found = model.cuda()(to_device(batch, torch.device("cuda")))["token_loss"]
    assert torch.isclose(found.cpu(), expected, rtol=1e-2)


def test_sounds_that_are_shorter_than_specaugments_masks_train():
    """https://github.com/huggingface/transformers/issues/15366"""
    task, model = built("ctc")
    assert model(batch_of(task, (0.05, "o"), (0.2, "ok"), (0.205, "ok"), (0.23, "yes")))["token_loss"].isfinite()


def test_a_whisper_without_a_generation_config_transcribes_a_long_sound():
    """https://github.com/huggingface/transformers/issues/21878"""
    shutil.copytree("english", "old", ignore=shutil.ignore_patterns("generation_config.json"))
    assert baseline("old", [speech.sound(4.5)])[0]


def test_a_tokenizer_with_more_characters_than_the_head_has_rows_trains():
    """https://github.com/huggingface/transformers/issues/12270"""
    shutil.copytree("ctc", "grown")
    (tokenizer := transformers.AutoTokenizer.from_pretrained("ctc")).add_tokens(["Ü"])
    tokenizer.save_pretrained("grown")
    task, model = built("grown", ["über"])
    batch = batch_of(task, (1, "über"))
    assert batch["targets"].max() < model.network.lm_head.out_features
    assert model(batch)["token_loss"].isfinite()
