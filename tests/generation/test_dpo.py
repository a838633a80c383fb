"""`task=dpo`: its rows, its reference, and what a trained run can do."""

import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from starlette.testclient import TestClient

import framework
from framework.checkpoint.format import SavedState
from framework.cli import lockstep
from framework.inference.server.app import create_app
from framework.inference.server.limits import Limits
from framework.tasks.language.preferences import objective
from tests.support import runs, writers
from tests.support.multimodal import CONV, write_csv, write_json_lines
from tests.support.preferences import on, write_pairs
from tests.support.writers import SGD

LN_2 = pytest.approx(math.log(2), abs=1e-6)
SHORT = ["training.batch_size=3", "training.micro_batch_size=2", "training.max_epochs=2", "optimizer.lr=1e-3"]


def train(folder, *words):
    return framework.train(None, [*words, f"env.save_dir={folder}"])


def turn(role, content):
    return {"role": role, "content": content}


def dataset(models, rows, name="rows.jsonl", **arguments):
    (write_csv if name.endswith(".csv") else write_json_lines)(name, rows)
    needs = framework.models.CausalLM.data_needs(str(models / "llama"))
    arguments = {"val_fraction": 0, "test_fraction": 0} | arguments
    built = framework.data.Preferences(train=name, data_dir="data", model_needs=needs, **arguments)
    built.needed_splits, built.run_type = ("train", "val", "test"), "train"
    built.prepare_data()
    return built


def shown(built):
    lines = dict(built.sample_as_text(built.collate([built.load("train")[0]])))
    return lines["chosen text"], lines["rejected text"]


def test_replies_that_begin_alike_do_not_hide_a_prompt_in_another_column(models):
    rows = [{"riddle": f"the {n} cat", "chosen": "it is a cat", "rejected": "it is a mat"} for n in range(5)]
    with pytest.raises(framework.DataError, match=r"(?s)dataset.columns.prompt.*whatever 'riddle' says"):
        dataset(models, rows)
    assert "the 0 cat" in shown(dataset(models, rows, columns={"prompt": "riddle"}))[0]
    assert shown(dataset(models, rows, columns={"prompt": None}))[0].startswith("it is a")


def loss_alone(policy, reference, tokenizer, rows):
    """By transformers, a reply at a time."""

    def log_prob(model, row, role):
        ids = torch.tensor(tokenizer.apply_chat_template(row["prompt"] + row[role], return_dict=False))
        logs = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])
        return logs[len(writers.prompt_ids(tokenizer, row["prompt"])) - 1 :].sum().item()

    ratios = torch.tensor(
        [[log_prob(policy, row, r) - log_prob(reference, row, r) for r in ("chosen", "rejected")] for row in rows]
    )
    margins = 0.1 * (ratios[:, 0] - ratios[:, 1])
    values = {"loss": -torch.nn.functional.logsigmoid(margins), "accuracy": (margins > 0).float(), "margin": margins}
    return {name: pytest.approx(value.mean().item(), abs=2e-5) for name, value in values.items()}


ASKED, GOOD, BAD = turn("user", "the cat"), turn("assistant", "sat"), turn("assistant", "ran")
SHAREGPT = [{"from": own["role"], "value": own["content"]} for own in (ASKED, GOOD, BAD)]


@pytest.mark.parametrize(
    ("row", "name"),
    [
        ({"prompt": [ASKED], "chosen": [GOOD], "rejected": [BAD]}, "rows.jsonl"),
        ({"chosen": [ASKED, GOOD], "rejected": [ASKED, BAD]}, "rows.jsonl"),
        ({"prompt": "the cat", "chosen": [ASKED, GOOD], "rejected": [ASKED, BAD], "messages": [ASKED]}, "rows.jsonl"),
        ({"question": "the cat", "chosen": "sat", "rejected": "ran"}, "rows.csv"),
        ({"prompt": json.dumps([ASKED]), "chosen": str([GOOD]), "rejected": str([BAD])}, "rows.csv"),
        ({"chosen": str(np.array([ASKED, GOOD])), "rejected": str([ASKED, BAD]).replace("}, {", "} {")}, "rows.csv"),
        ({"conversations": SHAREGPT[:1], "chosen": SHAREGPT[1], "rejected": SHAREGPT[2]}, "rows.jsonl"),
    ],
)
def test_each_layout_gives_the_same_pair(models, row, name):
    start = r"<|start|>user\nthe cat<|stop|>\n<|start|>assistant\n"
    assert shown(dataset(models, [row], name)) == tuple(rf"{start}⟦{word}<|stop|>\n⟧" for word in ("sat", "ran"))


def test_texts_that_go_on_get_no_template_and_only_the_reply_is_scored(models):
    row = {"chosen": "the cat sat on", "rejected": "the cat sank"}
    assert shown(dataset(models, [row])) == ("the cat⟦ sat on<|end|>⟧", "the cat⟦ sank<|end|>⟧")
    row = {"prompt": [ASKED, BAD, ASKED], "chosen": [turn("assistant", "sat on a mat")], "rejected": ""}
    chosen, rejected = shown(dataset(models, [row], "turns.jsonl", max_reply_length=2))
    assert (chosen.partition("⟦")[2], rejected.partition("⟦")[2]) == ("sat on⟧", r"<|stop|>\n⟧")


def test_a_reply_in_json_is_a_text_and_braces_in_a_turn_stay(models):
    row = {"prompt": str([turn("user", "{1} {2}")]), "chosen": '[{"value": 1}]', "rejected": '[{"role": "cook"}]'}
    chosen, rejected = shown(dataset(models, [row]))
    assert chosen.endswith(r'{1} {2}<|stop|>\n<|start|>assistant\n⟦[{"value": 1}]<|stop|>\n⟧')
    assert '⟦[{"role": "cook"}]' in rejected


def test_bad_pairs_are_reported_together_by_file_and_line(models):
    long = "the cat sat on a mat " * 9
    rows = [
        {"prompt": "the cat", "chosen": "sat", "rejected": "ran"},
        {"prompt": "the cat", "chosen": "sat", "rejected": "sat"},
        {"prompt": "the cat", "chosen": long + "far", "rejected": long + "fast"},
        {"prompt": long, "chosen": "sat", "rejected": "ran"},
        {"prompt": "the cat", "chosen": "sat", "rejected": None},
        {"chosen": [ASKED, GOOD], "rejected": [turn("user", "a dog"), BAD]},
        {"chosen": [ASKED, GOOD], "rejected": [ASKED, GOOD]},
    ]
    with pytest.raises(framework.DataError) as caught:
        dataset(models, rows, max_length=40)
    found = [line.strip() for line in str(caught.value).splitlines() if line.startswith(" ")]
    assert sorted(found) == [
        "rows.jsonl:2: its chosen and rejected replies have the same tokens",
        "rows.jsonl:3: the first 40 tokens of both, with the prompt, are alike",
        "rows.jsonl:4: its first answer starts after 40 tokens",
        "rows.jsonl:5: it has no rejected reply",
        "rows.jsonl:6: its chosen and rejected turns do not begin with the same prompt",
        "rows.jsonl:7: its chosen and rejected replies have the same tokens",
    ]
    with pytest.raises(framework.DataError, match="no 'chosen', only prompt, better"):
        dataset(models, [{"prompt": "a", "better": "b", "rejected": "c"}], "named.jsonl")


@pytest.mark.parametrize("opens_alike", [False, True])
def test_a_held_out_split_shares_no_prompt_and_no_conversation(models, opens_alike):
    def opening(number):
        return [turn("user", "Hello" if opens_alike else f"topic {number // 2}"), GOOD]

    rows = [
        {"prompt": [*opening(number), turn("user", f"question {number}")], "chosen": [GOOD], "rejected": rejected}
        for number in range(40)
        for rejected in ("ran", "far")
    ]
    built = dataset(models, rows, val_fraction=0.2, test_fraction=0.2)
    ids = [{item["id"] for item in built.load(split)} for split in ("train", "val", "test")]
    groups = [{number // (2 if opens_alike else 4) for number in own} for own in ids]
    assert list(map(len, ids)) == [48, 16, 16]
    assert sum(map(len, groups)) == len(set().union(*groups))


def test_dialogues_in_one_text_stay_in_one_split(models):
    """Anthropic's hh-rlhf has a pair for each turn, and a later prompt holds the reply that was chosen before."""
    starts = [
        f"\n\nHuman: topic {number}\n\nAssistant:{more}"
        for number in range(20)
        for more in ("", " I do.\n\nHuman: Why?\n\nAssistant:")
    ]
    rows = [{"chosen": f"{start} I do.", "rejected": start + other} for start in starts for other in (" No.", " I go.")]
    built = dataset(models, rows, val_fraction=0.2, test_fraction=0.2)
    groups = [{item["id"] // 4 for item in built.load(split)} for split in ("train", "val", "test")]
    assert list(map(len, groups)) == [12, 4, 4]


def test_a_few_greetings_do_not_make_a_few_conversations(models):
    greetings = [[turn("user", text), GOOD] for text in ("Hello", "Hi", "Hey")]
    rows = [{"prompt": [*greetings[n % 3], turn("user", str(n))], "chosen": "a", "rejected": "b"} for n in range(100)]
    built = dataset(models, rows, val_fraction=0.1, test_fraction=0.1)
    assert [len(built.load(split)) for split in ("train", "val", "test")] == [80, 10, 10]


@pytest.mark.slow
def test_fsdp_in_bf16_keeps_the_reference_and_the_model_apart(models):
    """Autocast kept its casts of the reference's weights, and used them in the model's own pass."""
    write_pairs("rows.jsonl", 6)
    words = [*on(models / "llama", "rows.jsonl"), *SHORT, "model.lora=null", "training.precision=bf16"]
    train("alone", *words)
    train("sharded", *words, "backend=fsdp", "backend.shard_modules=[LlamaDecoderLayer]")
    runs.assert_same_history("sharded", "alone", 1e-3)


def test_label_smoothing_is_the_cross_entropy_of_a_soft_label():
    values, output = torch.tensor([[-3.0, -9.0], [-5.0, -1.0], [-2.0, -2.0]]), {"log": {}}
    output |= {"log_probs": values, "reference_log_probs": torch.zeros(3, 2)}
    expected = torch.nn.BCEWithLogitsLoss(reduction="sum")(torch.tensor([3.0, -2.0, 0]), torch.full((3,), 0.8))
    torch.testing.assert_close(framework.losses.DPOLoss(0.5, 0.2)(output, {}), expected)
    assert output["log"] == {"accuracy": 0.5, "margin": pytest.approx(1 / 3)}


@pytest.mark.slow
def test_each_reply_meets_the_reference_once_across_a_resume(models, monkeypatch):
    write_pairs("rows.jsonl")
    counts, inner = [], objective.log_probs

    def counting(model, batch):
        counts.extend(batch["text_lengths"] * (not torch.is_grad_enabled()))
        return inner(model, batch)

    monkeypatch.setattr(objective, "log_probs", counting)
    words = [*on(models / "llama", "rows.jsonl"), "dataset.val=null", "dataset.val_fraction=0", "scheduler=null"]
    words += ["dataset.test_fraction=0", "training.batch_size=1", "training.micro_batch_size=1"]
    for epochs in (1, 2):
        train("run", *words, f"training.max_epochs={epochs}")
        assert len(counts) == 12  # Of the 24 replies of an epoch, that many differ.
    assert json.loads(Path("run/run.json").read_text())["settings"]["losses.dpo.beta"] == 0.1
    assert runs.history("run")[-1]["lr"] == 5e-5


@pytest.mark.slow
@pytest.mark.parametrize("lora", [[], ["model.lora=null"]], ids=["lora", "whole"])
def test_after_a_chat_run_the_reference_is_that_runs_model(models, lora):
    rows = write_pairs("rows.jsonl", 6)
    writers.write_chats("chats.jsonl", writers.conversations(8))
    chat = [*on(models / "llama", "chats.jsonl")[1:], *lora, "training.max_updates=2", "optimizer.lr=0.02"]
    train("chat", "task=chat", *chat)
    words = [*on(models / "llama", "rows.jsonl"), *SHORT, *lora, "checkpoint.init_from=chat", "scheduler=null"]
    result = train("whole", *words)
    train("resumed", *words, "training.max_epochs=1")
    train("resumed", *words)
    assert runs.history("whole")[0]["loss"] == LN_2
    assert runs.gap("whole", "resumed") == 0
    for run in ("chat", "whole"):
        assert lockstep.main(["export", run, "--format", "transformers", "--to", f"{run}-exported"]) == 0
    (policy, tokenizer), (reference, _) = writers.load("whole-exported"), writers.load("chat-exported")
    expected = loss_alone(policy, reference, tokenizer, rows) | {"num_samples": 6}
    assert result["val"] == expected == train("whole", *words, "run_type=val")["val"]
    assert result["val"]["loss"] < 0.68
    saved = max(Path("whole/checkpoints").iterdir())
    assert train("whole", *words, "run_type=val", f"checkpoint.init_from={saved}")["val"] == expected
    state = SavedState(saved, trusted=True).metadata
    assert all(name.startswith("model.") for name in state["weights"])
    assert not lora or len(state["weights"]) == len(runs.weights("whole"))
    assert state["update_rule"]["state"] is None
    shutil.rmtree("chat")
    with pytest.raises(framework.ConfigError, match=r"chat is gone\. The weights that this run started from"):
        train("whole", *words, "training.max_epochs=3")
    train("chat", "task=chat", *chat, "training.seed=5", "training.batch_size=2")
    with pytest.raises(framework.ConfigError, match=r"has changed\. The weights that this run started from"):
        train("whole", *words, "run_type=val")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llava", "joined", "t5"])
def test_other_models_start_at_ln_2_and_learn(models, kind):
    rows = [
        {"prompt": row["messages"][:-1], "chosen": row["messages"][-1:], "rejected": "no", "images": row["images"]}
        for row in writers.write_pictures(".", 4)
    ]
    texts = [{"prompt": row["prompt"][0]["content"], "chosen": "the cat", "rejected": "no"} for row in rows]
    write_json_lines("rows.jsonl", texts if kind == "t5" else rows)
    own = {
        "llava": ["model=image_to_text"],
        "joined": ["model=image_to_text", *CONV, "model.image_tokens=3", "dataset.image_processor={size:16}"],
        "t5": ["model=seq2seq", "model.config.dropout_rate=0.3"],
    }[kind]
    name = models / ("llama" if kind == "joined" else kind)
    result = train("run", *on(name, "rows.jsonl"), *own, f"model.name={name}", *SHORT, "scheduler=null")
    assert runs.history("run")[0]["loss"] == LN_2
    assert result["val"]["loss"] < 0.69
    assert lockstep.main(["inspect", "config=run/config.yaml"]) == 0


@pytest.mark.slow
@pytest.mark.parametrize("is_plain", [False, True])
def test_the_commands_work_on_a_trained_run(models, capsys, is_plain):
    rows = write_pairs("rows.jsonl", 6, turns=1)
    if is_plain:
        texts = ({role: f" {own[role][0]['content']}" for role in own} for own in rows)
        write_json_lines("rows.jsonl", list(texts))
    words = [*on(models / "llama", "rows.jsonl"), *SHORT]
    baseline = train("run", *words, "run_type=val")["val"]
    assert baseline == {"loss": LN_2, "accuracy": 0.5, "margin": 0, "num_samples": 6}
    train("run", *words)
    predicted = writers.predictions("run")
    write_json_lines("new.jsonl", [{"prompt": row["prompt"]} for row in predicted])
    assert [row["text"] for row in writers.predictions("run", "dataset.val=new.jsonl")] == [
        row["text"] for row in predicted
    ]
    assert len(predicted) == 2
    assert lockstep.main(["report", "run"]) == 0
    assert "margin" in Path("run/report.html").read_text()
    assert lockstep.main(["export", "run", "--format", "transformers", "--to", "exported"]) == 0
    capsys.readouterr()
    assert lockstep.main(["infer", "run", "--text", predicted[0]["prompt"]]) == 0
    assert json.loads(capsys.readouterr().out.splitlines()[-1])["text"] == predicted[0]["text"]
    with TestClient(create_app(framework.load_model("run"), 4, Limits(), {})) as client:
        assert client.post("/predict", json={"text": predicted[0]["prompt"]}).json()["text"] == predicted[0]["text"]
    model, tokenizer = writers.load("exported")
    assert (tokenizer.chat_template is None) == is_plain
    asked = [turn("user", predicted[0]["prompt"])]
    assert writers.text_alone(model, tokenizer, asked, max_new_tokens=4) == predicted[0]["text"]


# Each of the following is a fault that users of other libraries have reported.


@pytest.mark.slow
def test_repeated_questions_and_answers_move_the_loss(models):
    """https://github.com/huggingface/trl/issues/1843: the loss stayed at ln 2, and the margin at 0."""
    pairs = [("hello", "hi", "go away"), ("Best language?", "Python", "C++"), ("Best language?", "Java", "C++")]
    write_json_lines("rows.jsonl", [dict(zip(("prompt", "chosen", "rejected"), own, strict=True)) for own in pairs] * 4)
    result = train("run", *on(models / "gpt2", "rows.jsonl"), *SHORT, "model.lora=null", "model.config.attn_pdrop=0.2")
    assert runs.history("run")[0]["loss"] == LN_2
    assert result["val"]["accuracy"] == 1
    assert result["val"]["margin"] > 0.1


@pytest.mark.slow
def test_validation_moves_after_fine_tuning_in_four_bits(models):
    """https://github.com/huggingface/trl/issues/701: after QLoRA, with no reference given, it never changed."""
    write_pairs("rows.jsonl", 6)
    writers.write_chats("chats.jsonl", writers.conversations(8))
    train("chat", "task=chat", *on(models / "llama", "chats.jsonl")[1:], "model.quantize=nf4", "training.max_updates=2")
    words = ["model.quantize=nf4", "checkpoint.init_from=chat", "training.evaluate_at_start=true"]
    train("run", *on(models / "llama", "rows.jsonl"), *SHORT, *words)
    start, middle, end = (row["loss"] for row in runs.history("run") if row["split"] == "val")
    assert start == LN_2
    assert start > middle > end


def test_the_loss_does_not_grow_with_accumulation(models):
    """https://github.com/hiyouga/LlamaFactory/issues/5747: it was multiplied by the number of micro-batches."""
    write_pairs("rows.jsonl", 7)
    words = [*on(models / "llama", "rows.jsonl"), *SGD, "training.batch_size=5", "training.max_epochs=2"]
    train("whole", *words, "training.micro_batch_size=null", "dataset.packing=false")
    train("cut", *words, "training.micro_batch_size=2")
    runs.assert_same_history("cut", "whole", 1e-4)
    assert runs.gap("cut", "whole") < 1e-6


@pytest.mark.slow
def test_the_chosen_reply_is_the_one_that_gains(models):
    """https://github.com/huggingface/trl/issues/2578: the shorter replies won only once the columns were swapped."""
    rows = [{"text_prompt": word, "text_chosen": "sat", "text_rejected": "ran far and fast"} for word in writers.WORDS]
    write_json_lines("rows.jsonl", rows)
    columns = "dataset.columns={prompt:text_prompt,chosen:text_chosen,rejected:text_rejected}"
    train("run", *on(models / "llama", "rows.jsonl"), *SHORT, columns, "model.lora=null")
    assert lockstep.main(["export", "run", "--format", "transformers", "--to", "exported"]) == 0

    def losses(text):
        chats = [[turn("user", word), turn("assistant", text)] for word in writers.WORDS]
        return [writers.loss_alone(*writers.load(name), chats) for name in (models / "llama", "exported")]

    (before, after), (rejected_before, rejected_after) = losses("sat"), losses("ran far and fast")
    assert after < before
    assert rejected_after > rejected_before


@pytest.mark.slow
def test_adapters_on_embeddings_with_dropout_and_checkpointing_stay_finite(models):
    """https://github.com/huggingface/trl/issues/2435: logged values were NaN, with these settings."""
    write_pairs("rows.jsonl", 6)
    lora = "model.lora={lora_dropout:0.05,target_modules:[q_proj,k_proj,v_proj,embed_tokens]}"
    result = train("run", *on(models / "llama", "rows.jsonl"), *SHORT, lora, "model.activation_checkpointing=true")
    history = runs.history("run")
    assert (history[0]["loss"], history[0]["margin"]) == (LN_2, 0)
    assert all(math.isfinite(row[name]) for row in history for name in ("loss", "accuracy", "margin"))
    assert result["val"]["loss"] < 0.693
