"""Losses and gradients beside transformers on each row alone."""

import itertools
import math

import pytest
import torch
from torch.testing import assert_close

import framework
from framework.tasks.language.models import token_loss
from framework.tasks.language.models.packing import PACKABLE
from framework.tasks.language.processing.token_batches import collate_tokens
from tests.support import runs, writers
from tests.support.writers import FAMILY_SETTINGS, LLAMA, SGD, conversations, on, train, write_chats


@pytest.mark.parametrize("kind", [*PACKABLE, "gemma2", "opt", "bloom", "phi3", "mamba"])
def test_each_architecture_gives_the_librarys_loss_and_gradients(kind, monkeypatch):
    import transformers

    monkeypatch.setattr(token_loss, "_LOGITS_AT_ONCE", 200)
    known = transformers.AutoConfig.for_model(kind)
    config = {name: value for name, value in LLAMA.items() if hasattr(known, name)} | FAMILY_SETTINGS.get(kind, {})
    torch.manual_seed(0)
    ours = framework.models.CausalLM(config={"model_type": kind, **config}, vocab_size=50, pad_id=0, eos_id=1).eval()
    assert ours._packs == (kind in PACKABLE)
    theirs = type(ours.network)(type(known).from_dict(ours.network.config.to_dict())).eval()
    theirs.load_state_dict(ours.network.state_dict())
    rows = [(torch.randint(2, 50, (length,)), start) for length, start in ((9, 3), (3, 1), (12, 11), (7, 1))]
    labels = [ids.masked_fill(torch.arange(len(ids)) < start, -100) for ids, start in rows]
    expected = sum(
        (len(ids) - start) * theirs(input_ids=ids[None], labels=own[None]).loss
        for (ids, start), own in zip(rows, labels, strict=True)
    )
    expected.backward()
    items = [{"input_ids": ids[:-1], "targets": own[1:]} for (ids, _), own in zip(rows, labels, strict=True)]
    ours.training = True  # Its layers stay without dropout.
    for fixed_shapes, packed in itertools.product((False, True), repeat=2):
        if fixed_shapes:
            ours.use_fixed_shapes()
        ours.zero_grad()
        batch = collate_tokens(items, packed)
        if fixed_shapes and ours.graph_safe:
            batch = ours.graph_inputs(batch)
            assert batch["rows"]["input_ids"].shape == ((1, 256) if packed else (4, 32))
        (loss := ours(batch)["token_loss"]).backward()
        assert_close(loss, expected, atol=1e-4, rtol=1e-5)
        for own, other in zip(ours.parameters(), theirs.parameters(), strict=True):
            assert_close(own.grad, other.grad, atol=1e-4, rtol=1e-4)


def test_no_padding_reaches_the_layers_and_no_prompt_the_vocabulary(monkeypatch):
    model, seen = framework.models.CausalLM(config={"model_type": "llama", **LLAMA}, vocab_size=50), []
    monkeypatch.setattr(token_loss, "_LOGITS_AT_ONCE", 100)
    inner = torch.nn.functional.linear
    monkeypatch.setattr(
        torch.nn.functional, "linear", lambda x, w, b: seen.append((len(w), x.shape[:-1])) or inner(x, w, b)
    )
    targets = [torch.tensor([-100] * (length - 2) + [3, 4]) for length in (20, 3, 5)]
    model(collate_tokens([{"input_ids": own.clamp(min=0), "targets": own} for own in targets], packed=True))
    assert {shape for outputs, shape in seen if outputs != 50} == {(1, 28)}
    assert [shape for outputs, shape in seen if outputs == 50] == [(2,)] * 3


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("llama", ["training.micro_batch_size=4", "training.sort_by_length=true"]),
        ("llama", ["dataset.packing=false", "model.activation_checkpointing=true"]),
        ("gpt2", ["training.micro_batch_size=3", "model.activation_checkpointing=true"]),
        ("t5", ["training.micro_batch_size=4", "model=seq2seq"]),
    ],
)
def test_an_update_is_the_plain_loops_however_it_is_cut(models, name, words, capsys):
    chats = write_chats("rows.jsonl", conversations(10, turns=3 if name == "llama" else 1))
    result = train("run", *on(models / name, "rows.jsonl"), *SGD, *words, f"model.name={models / name}")
    model, tokenizer = writers.load(models / name)
    (before := writers.loss_alone(model, tokenizer, chats)).backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    assert next(row["loss"] for row in runs.history("run") if row["split"] == "train") == pytest.approx(
        before.item(), abs=1e-5
    )
    assert runs.gap("run", {f"network.{key}": value for key, value in model.state_dict().items()}) < 1e-5
    assert result["val"]["loss"] == pytest.approx(writers.loss_alone(model, tokenizer, chats).item(), abs=1e-4)
    assert result["val"]["perplexity"] == pytest.approx(math.exp(result["val"]["loss"]))
    assert ("cannot keep packed samples apart" in capsys.readouterr().out) == (name == "t5")


@pytest.mark.parametrize("packing", ["true", "false"])
def test_a_vision_language_model_takes_rows_with_and_without_images(models, tmp_path, packing):
    import transformers

    rows = writers.write_pictures(tmp_path)
    words = [*on(models / "llava", "pictures.jsonl", "image_to_text"), *SGD, "optimizer.lr=0"]
    result = train("run", *words, f"dataset.packing={packing}")
    model = transformers.AutoModelForImageTextToText.from_pretrained(models / "llava")
    processor = transformers.AutoProcessor.from_pretrained(models / "llava")
    assert result["val"]["loss"] == pytest.approx(writers.loss_with_images(model, processor, rows, "."), abs=1e-5)
    beams = 1 if packing == "true" else 2
    for row, written in zip(rows, writers.predictions("run", f"generation.num_beams={beams}"), strict=True):
        inputs = writers.with_images(processor, row | {"messages": row["messages"][:-1]}, ".", True)
        tokens = model.generate(**inputs, max_new_tokens=6, eos_token_id=[1, 3], num_beams=beams)
        assert (
            written["text"]
            == processor.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True).strip()
        )


@pytest.mark.parametrize("words", [["training.precision=bf16"], ["model.dtype=bfloat16", "model.lora=true"]])
def test_half_precision_stays_near(models, words):
    chats = write_chats("rows.jsonl", conversations(6))
    result = train("run", *on(models / "llama", "rows.jsonl"), *words, "optimizer.lr=1e-5")
    assert result["val"]["loss"] == pytest.approx(
        writers.loss_alone(*writers.load(models / "llama"), chats).item(), 0.02
    )
    assert isinstance(framework.load_model("run").predict(text="a cat")["text"], str)


def test_a_model_of_ones_own_learns_from_scores(tmp_path):
    (tmp_path / "input.txt").write_text("abcd" * 300)
    words = ["dataset=text", "dataset.train=input.txt", "dataset.max_length=8", "objective=language_model"]
    words += [f"env.user_dir={runs.LAB}", "model._target_=lab.plain.Bigrams", "metrics.perplexity.output_key=scores"]
    result = train("run", *words, "optimizer.lr=0.5", "training.max_updates=20")
    assert result["val"]["perplexity"] == pytest.approx(math.exp(result["val"]["loss"]))
    assert result["val"]["loss"] < 0.05


@pytest.mark.parametrize(
    ("name", "words", "message"),
    [
        ("t5", [], "Use model=seq2seq"),
        ("bert", [], "no causal model"),
        ("llava", [], "Use model=image_to_text"),
        ("gpt2", ["model._target_=framework.models.Seq2Seq"], "Use model=causal_lm"),
        ("gpt2", ["model._target_=framework.models.ImageToText"], "model/image_encoder=timm"),
        ("gpt2", ["losses.cross_entropy._target_=framework.losses.CrossEntropy"], "objective=language_model"),
        ("gpt2", ["dataset.max_length=500"], "the model has 128 positions"),
        ("gpt2", ["dataset.tokenizer=characters"], "needs its own tokenizer"),
        ("gpt2", ["generation.temperature=0.7"], "generation.do_sample=true"),
    ],
)
def test_a_model_of_another_kind_is_refused(models, name, words, message):
    write_chats("rows.jsonl", conversations(4))
    with pytest.raises(framework.ConfigError, match=message):
        train("run", *on(models / name, "rows.jsonl"), *words)


@pytest.mark.gpu
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-3), ("bf16", 0.05), ("fp16", 0.05)])
def test_a_gpu_gives_the_loss_of_the_cpu_and_keyed_texts(models, precision, tolerance):
    write_chats("rows.jsonl", conversations(10, turns=3))
    words = [*on(models / "llama", "rows.jsonl"), *SGD, "optimizer.lr=0.01", "generation.do_sample=true"]
    here = train("cpu", *words, "training.device=cpu")
    there = train("gpu", *words, "training.device=cuda", f"training.precision={precision}")
    assert there["val"]["loss"] == pytest.approx(here["val"]["loss"], rel=tolerance)
    assert writers.predictions("gpu") == writers.predictions("gpu")
