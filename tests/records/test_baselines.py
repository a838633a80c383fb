"""Scoring a pretrained model as it is, against transformers' own numbers."""

import csv
import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file
from torch import nn

import framework
from framework.errors import ConfigError
from tests.support import runs

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "fine", "film"]
TEXTS = ["good film", "bad", "fine fine film", "bad bad film", "good"]
NAMES = ["POSITIVE", "NEGATIVE", "NEUTRAL"]  # Not in the order of the alphabet.


def save_classifier(folder, names=NAMES, kind=transformers.BertForSequenceClassification):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    labels = {"id2label": dict(enumerate(names))} if names else {"num_labels": 2}
    kind(transformers.BertConfig(vocab_size=len(WORDS), initializer_range=1.0, **sizes, **labels)).save_pretrained(
        folder
    )
    transformers.BertTokenizer(vocab={word: number for number, word in enumerate(WORDS)}).save_pretrained(folder)
    return str(Path(folder).resolve())


def write_rows(name, texts, labels=None):
    with open(name, "w", newline="") as file:
        rows = zip(texts, labels, strict=True) if labels else zip(texts, strict=True)
        csv.writer(file).writerows([["text", "label"][: 2 if labels else 1], *rows])


def classify(name, *overrides):
    words = ["task=text_classification", f"model.name={name}", "dataset.test=test.csv", "env.data_dir=data"]
    return framework.train(None, [*words, "run_type=test", "loggers.tensorboard=null", *overrides])


@torch.no_grad()
def library_output(name, texts, targets):
    inputs = transformers.AutoTokenizer.from_pretrained(name)(texts, padding=True, return_tensors="pt")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name).eval()
    return model(**inputs, labels=torch.tensor(targets))


def assert_scores_as_the_library(scores, name, texts, targets):
    output = library_output(name, texts, targets)
    accuracy = (output.logits.argmax(1) == torch.tensor(targets)).float().mean()
    assert (scores["loss"], scores["accuracy"]) == pytest.approx((float(output.loss), float(accuracy)), abs=1e-4)


@pytest.mark.parametrize(
    ("labels", "overrides"),
    [
        (["positive", "negative", "neutral"], []),
        (["Positive", "Negative", "Negative"], []),  # The file lacks a class.
        (["0", "1", "1"], []),
        (["up", "down", "flat"], ["dataset.classes=[up,down,flat]"]),
    ],
)
def test_the_files_labels_are_matched_with_the_checkpoints(labels, overrides):
    name, rows = save_classifier("model"), [0, 1, 2, 1, 0]
    write_rows("test.csv", TEXTS, [labels[row] for row in rows])
    targets = [labels.index(labels[row]) for row in rows]
    assert_scores_as_the_library(classify(name, *overrides)["test"], name, TEXTS, targets)


def test_predictions_for_a_file_without_labels_have_the_checkpoints_names():
    name = save_classifier("model")
    write_rows("test.csv", TEXTS)
    rows = runs.json_lines(classify(name, "run_type=predict").save_dir / "predictions" / "test.jsonl")
    chosen = library_output(name, TEXTS, [0] * 5).logits.argmax(1)
    assert [row["label"] for row in rows] == [NAMES[number] for number in chosen]


def test_a_folder_of_photographs_needs_no_training_split():
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    config = transformers.ViTConfig(image_size=8, patch_size=4, id2label=dict(enumerate(NAMES)), **sizes)
    (model := transformers.ViTForImageClassification(config).eval()).save_pretrained("model")
    (processor := transformers.ViTImageProcessor(size={"height": 8, "width": 8})).save_pretrained("model")
    pictures = {"neutral": Image.new("RGB", (8, 8), "red"), "positive": Image.new("RGB", (8, 8), "blue")}
    for label, picture in pictures.items():
        Path("photos", label).mkdir(parents=True)
        picture.save(f"photos/{label}/one.png")
    words = ["dataset=image_folder", "dataset.root=photos", "dataset.test=.", "model=transformers", "model.name=model"]
    words += ["model.model_class=AutoModelForImageClassification", "run_type=test", "env.data_dir=data"]
    expected = model(**processor(list(pictures.values()), return_tensors="pt"), labels=torch.tensor([2, 0])).loss
    assert framework.train(None, words)["test"]["loss"] == pytest.approx(expected.item(), abs=1e-4)


@pytest.mark.parametrize(
    ("checkpoint", "message"),
    [
        ({}, r"has the 3 classes POSITIVE, NEGATIVE, NEUTRAL, and the dataset has down, up"),
        ({"names": ["POSITIVE", "NEGATIVE"]}, r"has the 2 classes"),
        ({"names": None}, r"does not name its classes"),
        ({"names": None, "kind": transformers.BertModel}, r"untrained weights.*classifier\.weight"),
    ],
)
def test_a_head_that_is_untrained_or_has_other_classes_is_refused(checkpoint, message):
    write_rows("test.csv", TEXTS, ["up", "down", "up", "down", "up"])
    with pytest.raises(ConfigError, match=message):
        classify(save_classifier("model", **checkpoint))
    assert not Path("runs").exists()


class Loaded(nn.Module):
    def __init__(self, new_head: bool = False):
        super().__init__()
        self.layer = nn.Linear(64, 10)
        self.layer.load_state_dict({"weight": torch.eye(10, 64), "bias": torch.zeros(10)})
        self.head = nn.Linear(10, 10) if new_head else nn.Identity()

    def forward(self, batch):
        return self.head(self.layer(batch["image"].flatten(1)))


def test_a_model_of_ones_own_is_scored_if_it_loads_all_its_weights():
    experiment = {"dataset": {"_target_": "framework.data.Digits"}, "model": {"_target_": f"{__name__}.Loaded"}}
    scores = framework.train(experiment, ["run_type=val"])["val"]
    save_file(Loaded().state_dict(), "weights.safetensors")
    assert scores == framework.train(experiment, ["run_type=val", "checkpoint.init_from=weights.safetensors"])["val"]
    with pytest.raises(ConfigError, match=r"untrained weights.*: head\.weight\."):
        framework.train(experiment, ["run_type=val", "model.new_head=true"])


def test_a_run_that_may_be_meant_is_never_scored_as_a_baseline(capsys):
    name = save_classifier("model")
    write_rows("test.csv", TEXTS, ["positive", "negative", "neutral", "negative", "positive"])
    same = ["dataset.train=test.csv", "dataset.val=test.csv", "training.max_updates=2", "optimizer.lr=0.1"]
    before = classify(name, *same)
    assert "Baseline: " in capsys.readouterr().out
    run = classify(name, *same, "run_type=train", "training.evaluate_at_start=true").save_dir
    assert run in before.save_dir.parents
    assert runs.history(run)[0] == {"update": 0, "split": "val", **before["test"]}
    assert classify(name, *same)["test"]["loss"] != before["test"]["loss"]
    assert classify(name, *same, "checkpoint.baseline=true") == before
    assert framework.train(before.save_dir / "config.yaml") == before

    shutil.copytree(run, "runs/tuned")
    for mistake in ([], ["env.save_dir=runs/tunde"], ["env.save_dir=runs"]):
        with pytest.raises(ConfigError, match=r"(?s)you may mean .*runs/t.*checkpoint\.baseline=true"):
            classify(name, *mistake)
    with pytest.raises(ConfigError, match=r"but it holds model\.json"):
        classify(name, "env.save_dir=runs/tuned/model")
    with pytest.raises(ConfigError, match="a copy of one that a run saved"):
        framework.train(shutil.copy(run / "config.yaml", "copy.yaml"), ["run_type=test"])
    assert classify(name, "env.save_dir=runs/before")["test"]["loss"] == before["test"]["loss"]

    for part in ("model", "checkpoints"):
        shutil.rmtree(Path("runs/tuned", part))
    Path("runs/tuned/status.json").write_text(json.dumps({"state": "interrupted", "update": 0}))
    with pytest.raises(ConfigError, match="no checkpoint yet"):
        framework.train("runs/tuned/config.yaml", ["run_type=test"])


def test_validating_at_the_start_changes_nothing_else(tmp_path):
    settings = ["training.max_updates=4", "training.evaluation_interval=2", "training.early_stop.patience=1"]
    plain = runs.train(tmp_path / "plain", *settings).save_dir
    runs.interrupt(tmp_path / "early", 3, *settings, "training.evaluate_at_start=true")
    early = runs.train(tmp_path / "early", *settings, "training.evaluate_at_start=true").save_dir
    first, *rest = runs.history(early)
    assert (first["update"], first["split"], rest, runs.gap(plain, early)) == (0, "val", runs.history(plain), 0)


@pytest.mark.slow
@pytest.mark.hub
def test_a_sentiment_classifier_gets_the_librarys_scores():
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    texts = ["A joy from start to end.", "Dull, and far too long.", "It has its moments.", "Not bad.", "I left early."]
    targets = [1, 0, 0, 1, 0]
    write_rows("test.csv", texts, [["negative", "positive"][target] for target in targets])
    assert_scores_as_the_library(classify(name)["test"], name, texts, targets)


@pytest.mark.slow
@pytest.mark.hub
@torch.no_grad()
def test_an_untouched_chat_model_gets_the_librarys_loss():
    name, total, count = "HuggingFaceTB/SmolLM2-135M-Instruct", 0.0, 0
    pairs = [("What is the capital of France?", "It is Paris."), ("Name a colour.", "Green, like the grass in May.")]
    chats = [[{"role": "user", "content": asked}, {"role": "assistant", "content": said}] for asked, said in pairs]
    Path("test.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    words = ["task=chat", f"model.name={name}", "dataset.test=test.jsonl", "run_type=test", "env.data_dir=data"]
    scores = framework.train(None, words)["test"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    for chat in chats:
        prompt = tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True)["input_ids"]
        answer = torch.tensor(tokenizer.apply_chat_template(chat)["input_ids"][len(prompt) : -1])  # To its end mark.
        labels = torch.cat([torch.full((len(prompt),), -100), answer])
        output = model(torch.cat([torch.tensor(prompt), answer])[None], labels=labels[None])
        total, count = total + float(output.loss) * len(answer), count + len(answer)
    assert scores["loss"] == pytest.approx(total / count, abs=1e-4)
