"""Adapters: what is trained, what is saved, and what peft and transformers make of the exports."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import framework
from framework.cli import lockstep
from tests.support import runs, writers
from tests.support.multimodal import CONV, shop, write_shop
from tests.support.writers import SGD, conversations, on, train, write_chats

IDS = torch.tensor([[5, 90, 17, 200, 8]])


def exported(format):
    assert lockstep.main(["export", "run", "--format", format, "--to", format]) == 0
    return format


def test_updates_are_those_of_peft_in_a_plain_loop(models):
    import peft

    chats = write_chats("rows.jsonl", conversations(6, turns=2))
    words = [*on(models / "llama", "rows.jsonl"), *SGD, "model.lora={r:4,lora_alpha:16,target_modules:all-linear}"]
    train("run", *words, "optimizer.lr=0")
    base, tokenizer = writers.load(models / "llama")
    model = peft.PeftModel.from_pretrained(base, exported("peft"), is_trainable=True)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(3):
        optimizer.zero_grad()
        writers.loss_alone(model, tokenizer, chats).backward()
        optimizer.step()
    train("three", *words, "training.max_updates=3", "training.micro_batch_size=4")
    assert (
        runs.gap("three", {f"network.{name}": p.detach() for name, p in base.named_parameters() if p.requires_grad})
        < 1e-5
    )


@pytest.mark.parametrize(
    ("name", "kind", "lora"),
    [
        ("llama", "causal_lm", "{r:4,use_dora:true,modules_to_save:[norm]}"),
        ("gpt2", "causal_lm", "true"),
        ("gpt2", "causal_lm", "null"),
        ("gpt2", "causal_lm", "{target_modules:[c_attn,wte]}"),
        ("gpt2", "causal_lm", "{target_modules:[c_attn,lm_head]}"),
        ("gpt2", "causal_lm", "{modules_to_save:[lm_head]}"),
        ("t5", "seq2seq", "{target_modules:[q,wo]}"),
        ("llava", "image_to_text", "{r:2}"),
    ],
)
def test_the_libraries_load_the_exports_and_give_the_same_logits(models, name, kind, lora):
    import peft
    import transformers

    write_chats("rows.jsonl", conversations(6))
    train(
        "run",
        *on(models / name, "rows.jsonl", kind),
        f"model.lora={lora}",
        "training.max_updates=3",
        "optimizer.lr=0.02",
    )
    loader = getattr(
        transformers,
        {"t5": "AutoModelForSeq2SeqLM", "llava": "AutoModelForImageTextToText"}.get(name, "AutoModelForCausalLM"),
    )
    inputs = {"input_ids": IDS} | ({"decoder_input_ids": IDS} if name == "t5" else {})
    saved = framework.load_model("run")
    ours, whole = saved.module.network(**inputs).logits, loader.from_pretrained(exported("transformers"))
    assert (ours - loader.from_pretrained(models / name)(**inputs).logits).abs().max() > 0.01
    assert_close(whole(**inputs).logits, ours, atol=1e-4, rtol=0)
    if name != "llava":
        question, tokenizer = (
            [{"role": "user", "content": "a cat"}],
            transformers.AutoTokenizer.from_pretrained("transformers"),
        )
        assert writers.text_alone(whole, tokenizer, question) == saved.predict(text="a cat")["text"]
    if lora == "null":
        assert lockstep.main(["export", "run", "--format=peft", "--to=peft"]) == 2
        assert not list(Path().glob("*peft*"))
    else:
        adapted = peft.PeftModel.from_pretrained(loader.from_pretrained(models / name), exported("peft"))
        assert_close(adapted.base_model.model(**inputs).logits, ours, atol=1e-5, rtol=0)
    assert lockstep.main(["export", "run", "--format=transformers", "--to=run"]) == 2


def test_only_what_trains_is_saved_and_a_resume_is_bit_for_bit(models):
    write_chats("rows.jsonl", conversations(12))
    words = [*on(models / "llama", "rows.jsonl"), "model.lora={lora_dropout:0.2}", "training.batch_size=4"]
    words += ["callbacks.ema={_target_:framework.training.EMA,decay:0.5}"]
    train("whole", *words, "training.max_updates=5")
    for updates in (2, 5):
        train("run", *words, f"training.max_updates={updates}")
    assert runs.gap("run", "whole") == 0
    assert all("lora_" in name for name in runs.weights("run"))
    saved = torch.load("run/checkpoints/update-00000005/state.pt")["weights"]
    assert json.loads(saved.pop("model.base_model"))["name"] == str(models / "llama")
    assert all("lora_" in name for name in saved)


def test_a_base_model_is_found_in_a_named_folder_and_a_changed_one_is_refused(models):
    write_chats("rows.jsonl", conversations(4))
    shutil.copytree(models / "llama", "base")
    words = [*on("base", "rows.jsonl"), "model.lora.r=2"]
    train("run", *words)
    before = framework.load_model("run").predict(text="a cat")
    weights = load_file("base/model.safetensors")
    weights["model.layers.1.mlp.up_proj.weight"][3, 7] += 1e-3
    save_file(weights, "base/model.safetensors", {"format": "pt"})
    for use in (
        lambda: framework.load_model("run"),
        lambda: train("run", *words, "training.max_updates=2"),
        lambda: train("other", *words, "checkpoint.init_from=run"),
        lambda: framework.train("run/config.yaml", ["run_type=val"]),
    ):
        with pytest.raises(framework.ConfigError, match="The base model has changed since training"):
            use()
    shutil.rmtree("base")
    with pytest.raises(framework.ConfigError, match=r"(?s)there is no folder.*--base"):
        framework.load_model("run")
    assert framework.load_model("run", base=models / "llama").predict(text="a cat") == before
    train("run", *words, "training.max_updates=2", f"model.name={models / 'llama'}", "checkpoint.resume=force")


@pytest.mark.parametrize("kind", ["concat", "transformers", "visual_bert"])
def test_a_classifier_trains_adapters_and_its_new_layers(models, kind):
    import peft
    import transformers

    write_shop("shop", 24)
    key = "model.text_encoder.name" if kind == "concat" else "model.name"
    words = [
        *shop("shop"),
        f"model={kind}",
        *CONV * (kind != "transformers"),
        f"{key}={models / 'bert'}",
        "loggers=null",
    ]
    train("start", *words, "model.lora={}", *SGD, "optimizer.lr=0")
    train("run", *words, "model.lora={}", "training.max_updates=3", "optimizer.lr=0.01")
    before, after = runs.weights("start"), runs.weights("run")
    moved = {name for name in after if not torch.equal(before[name], after[name])}
    assert not [name for name in moved if ".attention." in name and "lora_" not in name]
    assert {"lora_B" in name for name in moved} == {True, False}
    assert (moved == after.keys()) == (kind != "visual_bert")  # Its weights are no checkpoint's, and so are saved.
    model, sample = framework.load_model("run"), {"text": "nice small thing", "image": "shop/photos/0.png"}
    writers.write_json_lines("shop/new.jsonl", [{"photo": "0.png", "title": sample["text"]}])
    (row,) = writers.predictions("run", "dataset.val=new.jsonl")
    assert model.predict(**{name: sample[name] for name in model.processors})["scores"] == pytest.approx(
        row["scores"], abs=1e-5
    )
    if kind == "transformers":
        loader = transformers.AutoModelForSequenceClassification
        whole = loader.from_pretrained(exported("transformers"))
        inputs = transformers.AutoTokenizer.from_pretrained("transformers")(sample["text"], return_tensors="pt")
        adapted = peft.PeftModel.from_pretrained(
            loader.from_pretrained(models / "bert", num_labels=4), exported("peft")
        )
        for theirs in (whole, adapted):
            assert theirs(**inputs).logits[0].tolist() == pytest.approx(row["scores"], abs=1e-4)
        assert whole.config.id2label[row["prediction"]] == row["label"]


@pytest.mark.parametrize(
    ("lora", "message"),
    [
        ("{target_modules:[q_proj,query]}", "'query' matches nothing in the model. Its layers are called .*k_proj"),
        ("{target_modules:'.*_nothing'}", "matches nothing"),
        ("{target_modules:[mlp]}", "A LlamaMLP is not supported"),
        ("{alpha:16}", "Did you mean 'lora_alpha'"),
        ("{r:0}", "above 0"),
        ("{init_lora_weights:pissa}", "keep the base model"),
    ],
)
def test_adapters_that_cannot_be_meant_are_refused(models, lora, message):
    write_chats("rows.jsonl", conversations(4))
    with pytest.raises(framework.ConfigError, match=message):
        train("run", *on(models / "llama", "rows.jsonl"), f"model.lora={lora}")


def test_a_model_with_no_pretrained_weights_or_an_unfrozen_base_is_refused(models):
    with pytest.raises(framework.ConfigError, match="the model has none"):
        framework.train("digits", ["model.lora.r=4"])
    write_chats("rows.jsonl", conversations(4))
    train("run", *on(models / "llama", "rows.jsonl"), "model.lora=true")
    with pytest.raises(framework.ConfigError, match="has been unfrozen"):
        framework.load_model("run").module.requires_grad_(True).state_dict()


def test_weights_that_would_mean_something_else_are_refused(models):
    write_chats("rows.jsonl", conversations(4))
    words = on(models / "llama", "rows.jsonl")
    train("run", *words, "model.lora.r=4")
    with pytest.raises(framework.ConfigError, match=r"trained at the scale 2\.0, and would now act at 16\.0"):
        train("other", *words, "model.lora={r:4,lora_alpha:64}", "checkpoint.init_from=run")
    with pytest.raises(framework.ConfigError, match=r"Only one of the two has model\.lora"):
        train("other", *words, "checkpoint.init_from=run")
    with pytest.raises(framework.ConfigError, match="is a run or an adapter"):
        train("other", *words, "model.name=run")


@pytest.mark.parametrize("settings", ["{num_beams:2,no_repeat_ngram_size:1}", "{do_sample:true,temperature:0.5}"])
def test_an_export_writes_as_the_run_did(models, settings):
    import transformers

    write_chats("rows.jsonl", conversations(4))
    train("run", *on(models / "llama", "rows.jsonl"), "model.lora=true", f"generation={settings}")
    ours, theirs = framework.load_model("run"), transformers.GenerationConfig.from_pretrained(exported("transformers"))
    for name in ("num_beams", "no_repeat_ngram_size", "do_sample", "max_new_tokens"):
        assert getattr(theirs, name) == ours.generation[name]
    assert theirs.eos_token_id == [1, 3]
    assert not ours.module.network.use_kernels
    assert transformers.GenerationConfig.from_pretrained(exported("peft")).to_diff_dict() == theirs.to_diff_dict()
