"""Mixtures of experts, marks that a base model cannot write, and subclasses of the shipped models."""

import json
import sys
from pathlib import Path

import pytest
import torch

import framework
from framework.cli import lockstep
from tests.support import runs, students, writers
from tests.support.students import ANSWERS, BY_HEART, EXPERTS, chats, save, train, written
from tests.support.writers import SGD

BALANCED = "model.config={output_router_logits:true,router_aux_loss_coef:0.5}"
UNPACKED = EXPERTS | {"kind": "qwen2_moe", "shared_expert_intermediate_size": 16}


@pytest.mark.parametrize(
    ("config", "words"),
    [(EXPERTS, []), (EXPERTS, ["dataset.packing=false", "model.activation_checkpointing=true"]), (UNPACKED, [])],
    ids=["packed", "padded", "not packable"],
)
def test_the_balancing_loss_is_transformers_own_for_each_sample_at_any_micro_batch_size(config, words):
    model, tokenizer = save(**config, initializer_range=0.3)
    cross_entropy, balance, count = students.loss(model, tokenizer, chats()), 0, 0
    for chat in chats():
        ids, scored = tokenizer.apply_chat_template(chat, return_tensors="pt")["input_ids"], len(chat[1]["content"]) + 1
        balance, count = balance + scored * model(ids[:, :-1], output_router_logits=True).aux_loss, count + scored
    (cross_entropy + 0.5 * balance / count).backward()
    theirs = {f"network.{name}": (own - 0.1 * own.grad).detach() for name, own in model.named_parameters()}
    for size in (4, 3):
        result = train(BALANCED, *SGD, *words, f"training.micro_batch_size={size}", folder=f"by{size}")
        assert runs.gap(f"by{size}", theirs) < 1e-5
    model.load_state_dict({name.removeprefix("network."): own for name, own in theirs.items()})
    assert result["val"]["loss"] == pytest.approx(students.loss(model, tokenizer, chats()).item(), abs=1e-4)


def test_all_linear_adapts_as_many_weights_of_the_experts_as_peft_and_both_exports_hold_them():
    import peft

    theirs = peft.get_peft_model(save(**EXPERTS)[0], peft.LoraConfig(target_modules="all-linear"))
    train(BALANCED, "model.lora.target_modules=all-linear", "optimizer.lr=0.01", "training.max_updates=2")
    assert sum(own.numel() for own in runs.weights("run").values()) == theirs.get_nb_trainable_parameters()[0]
    assert any(own.any() for name, own in runs.weights("run").items() if "experts" in name and "lora_B" in name)
    for format in ("transformers", "peft"):
        assert lockstep.main(["export", "run", "--format", format, "--to", format]) == 0


def test_all_linear_of_format_1_had_no_adapters_on_the_experts():
    save(**EXPERTS, initializer_range=0.3)
    train("model.lora={target_modules:all-linear,target_parameters:null}", "optimizer.lr=0.01")
    assert not [name for name in runs.weights("run") if "experts" in name]
    expected, saved = written(), json.loads((file := Path("run/model/model.json")).read_text())
    del saved["model"]["lora"]["target_parameters"], saved["defaulted"]
    file.write_text(json.dumps(saved | {"format_version": 1}))
    assert written() == expected


def test_adapters_under_an_untrained_end_mark_are_refused_with_a_remedy_that_works():
    model, _ = save(special=[f"<|reserved_{n}|>" for n in range(20)])
    with torch.no_grad():
        for weight in (model.lm_head.weight, model.model.embed_tokens.weight):
            weight[257:] = weight[257] + 1e-4 * torch.randn_like(weight[257:])
    model.save_pretrained("base")
    lora = "model.lora.target_modules=all-linear"
    with pytest.raises(framework.ConfigError, match=r"(?s)modules_to_save: the answers hold <\|done\|>.*\[lm_head\]"):
        train(lora, folder="refused")
    train(*BY_HEART, lora, "model.lora.modules_to_save=[lm_head]")
    assert written() == list(ANSWERS.values())


class MyLM(framework.models.CausalLM):
    pass


def test_a_subclass_takes_adapters_and_is_told_its_objective(monkeypatch):
    import peft

    monkeypatch.setattr(sys.modules["__main__"], "MyLM", MyLM, raising=False)
    theirs = peft.get_peft_model(save()[0], peft.LoraConfig())
    train("model._target_=__main__.MyLM", "model.name=base", "model.lora=true", "optimizer.lr=0.01")
    assert sum(own.numel() for own in runs.weights("run").values()) == theirs.get_nb_trainable_parameters()[0]
    loaded = framework.load_model("run", trust=True).module.state_dict()
    assert runs.gap("run", {name: own for name, own in loaded.items() if torch.is_tensor(own)}) == 0
    with pytest.raises(framework.ConfigError, match="Add objective=language_model"):
        writers.train("other", "dataset=chat", "dataset.train=rows.jsonl", "model._target_=__main__.MyLM")
