"""Masked language modelling: its texts, its masks, its head, and its guesses beside transformers'."""

import json
import math
import pickle
from collections import Counter
from pathlib import Path

import pytest
import torch
import transformers
from starlette.testclient import TestClient

import framework
from framework.cli import lockstep
from framework.data.loading.batches import SampleReader
from framework.data.processors.windows import WindowProcessor
from framework.inference.server.app import create_app
from framework.inference.server.limits import Limits
from tests.support import subwords
from tests.support.masked_words import SIZES, save_encoder, sentences
from tests.support.multimodal import write_csv
from tests.support.runs import history, json_lines

TASK = ["task=masked_language_model", "model.name=encoder", "loggers=null"]


def loaded(train, max_length=32, **arguments):
    processor = WindowProcessor("encoder", max_length, buckets=None)
    fractions = {"val_fraction": 0, "test_fraction": 0}
    builder = framework.data.MaskedTexts(
        train=train, text_processor=processor, data_dir="data", **fractions | arguments
    )
    builder.prepare_data()
    return builder


def texts_of(path, **arguments):
    samples = loaded(path, 512, **arguments).load("train")
    return [samples.sample(index)["text"] for index in range(len(samples))]


def assert_same_guesses(ours, theirs):
    theirs = [theirs] if isinstance(theirs[0], dict) else theirs
    assert [own["words"] for own in ours] == [
        [one["token_str"].strip() or one["token_str"] for one in own] for own in theirs
    ]
    for own, other in zip(ours, theirs, strict=True):
        assert own["scores"] == pytest.approx([one["score"] for one in other], rel=1e-3)


def test_texts_are_lines_or_paragraphs_or_rows_of_one_file_or_of_many():
    save_encoder()
    lines = sentences(12)
    Path("corpus/more").mkdir(parents=True)
    Path("corpus/lines.txt").write_bytes(("\ufeff" + "\r\n".join([*lines[:5], " ", *lines[5:]])).encode())
    paragraphs = ["\n".join(lines[start : start + 2]) for start in range(0, 12, 2)]
    Path("corpus/more/book.md").write_text("\n\n".join(paragraphs))
    write_csv("corpus/rows.csv", [{"Sentence": text, "note": "no"} for text in ("", *lines)])
    assert [texts_of(f"corpus/{name}") for name in ("lines.txt", "*/*.md", "rows.csv")] == [lines, paragraphs, lines]
    assert texts_of("corpus") == [*lines, *paragraphs, *lines]
    assert texts_of("corpus/rows.csv", columns={"text": "note"}) == ["no"] * 13
    Path("corpus/latin.txt").write_bytes("café".encode("latin-1"))
    write_csv("corpus/other.csv", [{"body": "it is"}])
    with pytest.raises(
        framework.DataError, match=r"latin\.txt: it is not UTF-8(?s:.*)other\.csv:2: no 'text', only body"
    ):
        texts_of("corpus")


@pytest.mark.parametrize("kind", subwords.KINDS)
def test_no_token_of_a_long_text_is_lost_and_its_pieces_share_a_split(kind):
    tokenizer = save_encoder(kind)
    texts = [*sentences(8, words=90), "北京" * 70, "an" * 40 + " 🙂é\u0301" * 30]
    write_csv("rows.csv", [{"text": text} for text in texts])
    builder, found = loaded("rows.csv", val_fraction=0.2), {}
    for split in ("train", "val"):
        for item in (samples := builder.load(split)):
            ((numbers, positions),) = item["windows"]
            numbers[positions] = item["targets"]
            assert numbers.tolist() == tokenizer(item["text"]).input_ids
            found.setdefault((split, int(str(item["id"]).partition(":")[0])), []).append(item["text"])
        assert len(samples) > 4
    assert sorted((row, "".join(pieces)) for (_, row), pieces in found.items()) == list(enumerate(texts))


def test_a_piece_of_a_long_text_is_read_without_the_rest_of_it():
    save_encoder()
    (text,) = sentences(1, words=90)
    write_csv("rows.csv", [{"text": text}])
    samples = pickle.loads(pickle.dumps(loaded("rows.csv").load("train")))  # As a spawned loader worker gets them.
    samples.texts.read = None
    assert "".join(item["text"] for item in samples) == text


def test_masks_follow_the_key_in_berts_shares_and_no_text_is_without_one():
    """https://github.com/huggingface/transformers/issues/16711"""
    tokenizer = save_encoder()
    Path("texts.txt").write_text(
        "\n".join(["in", *(" ".join(["the"] * 39 + [letter]) for letter in "abcdefghij" * 10)])
    )
    builder = loaded("texts.txt", 64)
    reader = SampleReader(builder.load("train"), "train", 0, builder.collate)
    first, again, later = (reader.read_batch(range(101), epoch, range(101)) for epoch in (0, 0, 1))
    assert torch.equal(first["input_ids"], again["input_ids"])
    assert not torch.equal(first["positions"], later["positions"])
    assert first["is_guessed"].sum(1).tolist() == [1] + [6] * 100
    seen, true = (
        own[first["is_guessed"]] for own in (first["input_ids"].gather(1, first["positions"]), first["targets"])
    )
    kinds = Counter(
        "mask" if own == tokenizer.mask_token_id else bool(own == right) for own, right in zip(seen, true, strict=True)
    )
    assert [kinds[kind] / len(seen) for kind in ("mask", True, False)] == pytest.approx([0.8, 0.1, 0.1], abs=0.05)


@pytest.mark.parametrize(
    "kind", ["bert", "roberta", "distilbert", "electra", "albert", "deberta-v2", "modernbert", "mpnet", "roformer"]
)
def test_the_head_at_the_masks_alone_gives_the_loss_and_gradients_of_transformers(kind):
    sizes = {"dim": 16, "n_layers": 1, "n_heads": 2, "hidden_dim": 16} if kind == "distilbert" else SIZES
    config = {"model_type": kind, "vocab_size": 30, "pad_token_id": 1, **sizes}
    model = framework.models.MaskedLM(None, config=config).eval()
    mask = torch.arange(7) < torch.tensor([[7], [4]])
    batch = {"input_ids": torch.randint(2, 30, (2, 7)).masked_fill(~mask, 1), "text_mask": mask}
    batch |= {"positions": torch.tensor([[2, 5], [3, 0]]), "targets": torch.tensor([[4, 9], [7, -100]])}
    labels = torch.full((2, 7), -100).scatter(1, batch["positions"], batch["targets"])
    losses = model(batch)["token_loss"] / 3, model.network(batch["input_ids"], mask.long(), labels=labels).loss
    trained = [own for own in model.parameters() if own.requires_grad]
    ours, theirs = (torch.autograd.grad(own, trained, materialize_grads=True) for own in losses)
    torch.testing.assert_close((losses[0], ours), (losses[1], theirs), atol=1e-5, rtol=1e-4)


def test_a_run_learns_with_fixed_masks_in_evaluation_and_serves_its_guesses(capsys):
    save_encoder()
    Path("texts.txt").write_text("\n".join(f"the in on is met {n % 10} {n // 10}" for n in range(100)))
    words = [*TASK, "dataset.train=texts.txt", "env.save_dir=run", "optimizer.lr=0.02", "training.max_epochs=8"]
    result = framework.train(None, words)
    scores = [row for row in history("run") if row["split"] == "val"]
    assert scores[-1]["loss"] < scores[0]["loss"] - 1
    assert result["test"]["perplexity"] == pytest.approx(math.exp(result["test"]["loss"]), rel=1e-5)
    assert lockstep.main(["report", "run", "--split", "test"]) == 0
    rows = json_lines("run/predictions/test.jsonl")
    assert sum(row["loss"] for row in rows) / len(rows) == pytest.approx(result["test"]["loss"], rel=1e-4)
    right = [row["masks"][0]["words"][0] == row["true_words"][0] for row in rows]
    assert sum(right) / len(rows) == result["test"]["accuracy"] > 0.3
    assert "<mark" in Path("run/report.html").read_text()

    model, text = framework.load_model("run"), "the in [MASK] is met 1 2"
    answer = model.predict(text=text)
    assert (answer["masks"][0]["start"], answer["masks"][0]["end"]) == (7, 13)
    assert answer["text"] == text.replace("[MASK]", answer["masks"][0]["words"][0])
    with TestClient(create_app(model, 4, Limits(), {}), base_url="http://127.0.0.1") as client:
        assert client.post("/predict", json={"text": text}).json() == answer
        assert "has no mask" in client.post("/predict", json={"text": "the in"}).text
    Path("new.txt").write_text(f"{text}\n")
    for given in (["--text", text], ["--file", "new.txt"]):
        capsys.readouterr()
        assert lockstep.main(["infer", "run", *given]) == 0
        assert json.loads(capsys.readouterr().out)["masks"] == answer["masks"]


@pytest.mark.parametrize("kind", ["wordpiece", "byte_level"])
def test_guesses_are_those_of_the_pipeline_before_training_and_after_an_export(kind):
    """The space before a mask: https://github.com/huggingface/transformers/issues/8507"""
    mask = save_encoder(kind, initializer_range=0.5).mask_token
    texts = ["the goal of [MASK] is in", f"[MASK] is [MASK]{mask}."]
    write_csv("new.csv", [{"text": text} for text in texts])
    baseline = framework.train(None, [*TASK, "run_type=predict", "dataset.train=null", "dataset.test=new.csv"])
    Path("texts.txt").write_text("\n".join(sentences(20)))
    lora = ["model.lora=true"] if kind == "byte_level" else []
    framework.train(None, [*TASK, "dataset.train=texts.txt", "env.save_dir=run", "optimizer.lr=0.01", *lora])
    assert lockstep.main(["export", "run", "--format", "transformers", "--to", "adapted"]) == 0
    model = framework.load_model("run")
    rows = {"encoder": json_lines(next(Path(baseline.save_dir).rglob("test.jsonl")))}
    rows["adapted"] = model.predict_batch([{"text": text} for text in texts])
    for folder, own in rows.items():
        pipeline = transformers.pipeline("fill-mask", folder, device="cpu")
        for text, row in zip(texts, own, strict=True):
            assert_same_guesses(row["masks"], pipeline(text.replace("[MASK]", mask)))
    before, after = (transformers.AutoTokenizer.from_pretrained(folder) for folder in rows)
    assert (after("in", "on"), after.special_tokens_map) == (before("in", "on"), before.special_tokens_map)

    # A mask beyond the model's limit: https://github.com/huggingface/transformers/pull/26234
    long = f"[MASK] {'in ' * 200}[MASK] {'on ' * 200}[MASK]"
    assert [long[own["start"] : own["end"]] for own in model.predict(text=long)["masks"]] == ["[MASK]"] * 3
    write_csv(
        "rows.csv", [{"premise": text, "hypothesis": "in", "label": n % 2} for n, text in enumerate(sentences(20))]
    )
    words = ["task=text_classification", "model.name=adapted", "dataset.train=rows.csv", "training.max_updates=1"]
    assert framework.train(None, [*words, "loggers=null"])["test"]["num_samples"] == 2


@pytest.mark.slow
@pytest.mark.parametrize("format", ["onnx", "torch", "peft"])
def test_the_other_exports_are_checked_against_the_model(format):
    save_encoder()
    Path("texts.txt").write_text("\n".join(sentences(20)))
    framework.train(None, [*TASK, "dataset.train=texts.txt", "env.save_dir=run", "model.lora=true"])
    assert lockstep.main(["export", "run", "--format", format, "--to", "exported"]) == 0
    assert Path("exported/tokenizer.json").exists()
