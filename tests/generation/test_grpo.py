"""`task=grpo` in one process, with tiny models."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import framework
from framework.cli import lockstep
from tests.support import rewards, runs, writers
from tests.support.multimodal import write_csv, write_json_lines
from tests.support.rewards import GROUPS, RECORDED, STEPS, VOWELS, on, write_prompts
from tests.support.writers import SGD


@pytest.fixture
def words(models):
    write_prompts("prompts.jsonl")
    return [*on(models / "llama"), VOWELS]


def texts():
    return [[own.text for own in group] for group in GROUPS]


@pytest.mark.slow
def test_it_learns_and_every_command_takes_the_run(words, capsys):
    words += ["rewards=length", "rewards.length.weight=3", "losses.grpo.beta=0.01", "optimizer.lr=0.02"]
    words += ["loggers.tensorboard._target_=framework.training.TensorBoard", "training.max_epochs=8"]
    words += [
        "training.evaluation_interval=8",
        "training.batch_size=10",
        "training.micro_batch_size=10",
        "env.save_dir=run",
    ]
    before = framework.train(None, [*words, "run_type=val"])["val"]
    after = framework.train(None, words)["val"]
    assert after["reward"] > before["reward"] + 1
    assert after["reward"] == pytest.approx(after["reward/vowels"] + 3 * after["reward/length"])
    assert after["num_samples"] == 10
    assert framework.train("run/config.yaml", ["run_type=val"])["val"] == after
    first, *_, last = (line for line in runs.history("run") if line["split"] == "train")
    assert first["kl"] == pytest.approx(0, abs=1e-9)
    assert last["kl"] > 0.01
    assert {"reward/vowels", "reward/length", "completion_length", "unfinished_share", "tied_share"} < last.keys()
    assert runs.log_of("run").count("Update 8, train, reward ") == 4
    assert b"texts/train/4" in b"".join(path.read_bytes() for path in Path("run/tensorboard").iterdir())

    write_json_lines("new.jsonl", [{"prompt": "a cat"}])  # A prediction needs none of the rewards' columns.
    (row,) = writers.predictions("run", "dataset.val=new.jsonl", "rewards=exact_match")
    capsys.readouterr()
    assert lockstep.main(["infer", "run", "--text", "a cat"]) == 0
    assert json.loads(capsys.readouterr().out)["text"] == row["text"]
    assert lockstep.main(["inspect", "config=run/config.yaml"]) == 0
    assert "row['answer']" in capsys.readouterr().out
    assert lockstep.main(["export", "run", "--format", "transformers", "--to", "exported"]) == 0
    assert "num_completions" not in Path("exported/generation_config.json").read_text()


@pytest.mark.slow
def test_a_report_needs_no_trust_in_a_reward_that_it_does_not_call(words):
    writers.train("run", *words)
    assert lockstep.main(["report", "run", "--split", "val"]) == 0
    assert "written" in Path("run/report.html").read_text()


def test_equal_rewards_add_no_gradient(words):
    """Three times 0.1, divided by three, is not 0.1."""
    equal = [f"rewards.vowels._target_={rewards.__name__}.constant", "generation.num_completions=3"]
    writers.train("run", *words, *equal, *RECORDED)
    assert not any(gradient.any() for _, gradient in STEPS[0].values())
    assert {name: runs.history("run")[0][name] for name in ("loss", "tied_share")} == {"loss": 0, "tied_share": 1}


def test_accumulation_changes_neither_texts_nor_weights(words):
    """github.com/huggingface/trl/issues/3021, and 2858 for sizes that divide nothing."""
    words += [*SGD, *RECORDED, "training.batch_size=5", "generation.num_completions=3", "generation.max_new_tokens=60"]
    words += ["training.max_updates=2"]
    writers.train("whole", *words, "training.micro_batch_size=5")
    expected = texts()
    assert len({own.length for group in GROUPS for own in group}) > 3
    writers.train("cut", *words, "training.micro_batch_size=2", "generation.batch_size=12")
    assert texts() == expected
    assert runs.gap("whole", "cut") < 1e-5
    runs.assert_same_history("cut", "whole", 1e-4)


def test_each_seed_update_row_and_completion_draws_its_own_text(words, models):
    """github.com/huggingface/trl/issues/5783: the checkpoint's own settings made the texts of a group alike."""
    shutil.copytree(models / "llama", "greedy")
    settings = {"do_sample": True, "temperature": 1e-6, "top_k": 1, "repetition_penalty": 5.0, "eos_token_id": 1}
    Path("greedy/generation_config.json").write_text(json.dumps(settings))
    write_json_lines("prompts.jsonl", [{"prompt": "a cat"}] * 2)
    words += [*RECORDED, "optimizer.lr=0", "training.max_updates=2", "training.max_epochs=2", "model.lora=null"]
    found = []
    for number, more in enumerate(
        [[], ["model.name=greedy", "generation.repetition_penalty=null"], ["training.seed=1"]]
    ):
        writers.train(f"run-{number}", *words, *more)
        found.append([text for group in texts() for text in group])
    assert found[0] == found[1]
    assert len({*found[0], *found[2]}) == 2 * 2 * 2 * 4


def test_a_temperature_near_zero_gives_finite_gradients(words):
    """github.com/huggingface/trl/issues/3640"""
    words += [*RECORDED, "generation.temperature=1e-4", "losses.grpo.beta=0.1", "training.max_updates=2"]
    writers.train("run", *words)
    assert all(gradient.isfinite().all() for step in STEPS for _, gradient in step.values())
    assert runs.history("run")[0]["tied_share"] > 0.8


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_a_gpu_samples_from_the_weights_of_each_update_and_resumes(words):
    words += ["losses.grpo={beta:0.01,num_iterations:2}", "optimizer.lr=0.01", "training.batch_size=10"]
    words += ["training.max_epochs=8", "training.evaluation_interval=8", "training.device=cuda"]
    writers.train("whole", *words, "training.max_updates=8")
    for updates in (3, 8):
        writers.train("resumed", *words, f"training.max_updates={updates}")
    first, *_, last = (line for line in runs.history("whole") if line["split"] == "train")
    assert last["reward"] > first["reward"] + 1
    assert runs.gap("resumed", "whole") == 0


class Rows:
    seen = None

    def __call__(self, texts, rows):
        Rows.seen[rows[0].pop("n")] = rows[0]
        return [0] * len(texts)


def test_rewards_get_every_column_and_the_model_only_the_prompt(models):
    turns = [{"role": "user", "content": "a cat"}]
    rows = [
        {"prompt": "a cat", "input": "secret", "answer": {"any": [1]}, "label": False},
        {"prompt": turns, "input": "secret", "answer": ["secret", "two"], "label": "x"},
        {"messages": [*turns, {"role": "assistant", "content": "secret"}]},
    ]
    write_json_lines("prompts.jsonl", [row | {"n": number} for number, row in enumerate(rows)])
    Rows.seen = {}
    writers.train(
        "run", *on(models / "llama"), *RECORDED, *(f"rewards.{name}._target_={__name__}.Rows" for name in "ab")
    )
    assert Rows.seen == {number: row | {"prompt_messages": turns} for number, row in enumerate(rows)}
    prompt = writers.prompt_ids(writers.tokenizer(), turns)
    assert [group[0].item["input_ids"][: len(prompt)].tolist() for group in GROUPS] == [prompt] * 3


@pytest.mark.parametrize("template", [None, ""])
def test_turns_in_a_csv_cell_are_turns_and_an_empty_template_is_none(models, template):
    write_csv("prompts.csv", [{"prompt": str([{"role": "user", "content": "a cat"}]), "answer": 1}])
    needs = framework.models.CausalLM.data_needs(str(models / "llama"))
    built = framework.data.ChatPrompts(
        train="prompts.csv", val="prompts.csv", template=template, data_dir="data", model_needs=needs
    )
    built.needed_splits, built.run_type = ("train",), "train"
    built.prepare_data()
    text = writers.tokenizer().decode(built.load("train")[0]["input_ids"])
    assert text == ("<|start|>user\na cat<|stop|>\n<|start|>assistant\n" if template is None else "a cat")


@pytest.mark.parametrize(("name", "kind"), [("gpt2", "causal_lm"), ("t5", "seq2seq"), ("llava", "image_to_text")])
def test_other_models_get_the_policy_gradient_of_a_plain_loop(models, name, kind):
    import transformers

    write_prompts("prompts.jsonl", 4)
    if name == "llava":
        writers.write_pictures(".", 4)
    words = on(models / name, "pictures.jsonl" if name == "llava" else "prompts.jsonl")
    writers.train("run", f"model={kind}", *words, VOWELS, *RECORDED, "model.lora=null", "training.clip_norm=null")
    vision = transformers.AutoModelForImageTextToText
    network = vision.from_pretrained(models / name) if name == "llava" else writers.load(models / name)[0]
    tokens = sum(own.length for group in GROUPS for own in group)
    for group in GROUPS:
        scores = torch.tensor([own.reward for own in group])
        for own, advantage in zip(group, (scores - scores.mean()) / (scores.std() + 1e-4), strict=True):
            ids, targets = own.item["input_ids"][None], own.item["targets"]
            more = {"labels": targets[None]} if name == "t5" else own.item.get("vision", {})
            loss = torch.nn.functional.cross_entropy(network(input_ids=ids, **more).logits[0], targets, reduction="sum")
            (advantage * loss / tokens).backward()
    used = {name: own.grad for name, own in network.named_parameters() if own.grad is not None}
    assert max(float(own.abs().max()) for own in used.values()) > 0.01
    assert max(float((own - STEPS[0][name][1]).abs().max()) for name, own in used.items()) < 1e-5


@pytest.mark.slow
def test_the_memory_trial_measures_the_longest_texts_and_calls_no_reward(words):
    def need(tokens):
        folder, failing = f"run-{tokens}", f"rewards.vowels={{_target_:{rewards.__name__}.Faulty,fault:raises}}"
        with pytest.raises(framework.RunFailed, match="at update 1"):
            writers.train(folder, *words, failing, f"generation.max_new_tokens={tokens}", "training.batch_size=10")
        return json.loads(Path(folder, "run.json").read_text())["starts"][0]["micro_batch_bytes"][1]

    assert need(60) > 2 * need(6)
