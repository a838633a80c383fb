"""Prompts, rewards that record or fail on request, and what TRL makes of the same completions."""

import gzip
import math
import os
import re
import signal
import time
from pathlib import Path

import torch

import framework
from framework.rules import GRPO
from tests.support import runs
from tests.support.multimodal import write_json_lines
from tests.support.writers import SGD, conversations

QUIET = ["loggers=null", "generation.max_new_tokens=6", "generation.num_completions=4", "training.log_interval=1"]
VOWELS = f"rewards.vowels._target_={__name__}.vowels"


def write_prompts(path, count=10):
    rows = [{"prompt": f"{chat[0]['content']} {n}", "answer": n} for n, chat in enumerate(conversations(count))]
    write_json_lines(path, rows)
    return rows


def write_gsm8k(folder):
    rows = [{"question": f"{n} cats and a dog?", "answer": f"{n} + 1 = {n + 1}\n#### {n + 1}"} for n in range(44)]
    Path(folder).mkdir(parents=True)
    write_json_lines(path := Path(folder, "test.jsonl"), rows[:40])
    Path(folder, "train.jsonl.gz").write_bytes(gzip.compress(path.read_bytes()))
    write_json_lines(path, rows[40:])


def on(model, file="prompts.jsonl"):
    return ["task=grpo", f"model.name={model}", f"dataset.train={file}", f"dataset.val={file}", *QUIET]


def vowels(texts, rows):
    return [sum(map(text.count, "aeiou")) + len(text) / 7 for text in texts]


def constant(texts, rows, value=0.1):
    return [value] * len(texts)


def witnessed(texts, rows):
    from lab.faults import record, strike

    record("texts", texts=texts, answer=rows[0]["answer"])
    strike(f"reward {rows[0]['answer']}")
    return vowels(texts, rows)


def trl_style(completions, answer, **kwargs):
    return [0.0] * len(completions)


def half_ported(completions, answer):
    return [float(str(right) in text) for text, right in zip(completions, answer, strict=True)]


class Faulty:
    """It fails for the row whose answer is 2."""

    def __init__(self, fault):
        self._fault = fault

    def __call__(self, texts, rows):
        return getattr(self, self._fault)(texts) if rows[0]["answer"] == 2 else vowels(texts, rows)

    def raises(self, texts):
        return {}["missing"]

    def exits(self, texts):
        raise SystemExit

    def sleeps(self, texts):
        time.sleep(100)

    def backtracks(self, texts):
        re.fullmatch("(a+)+b", "a" * 60)

    def swallows(self, texts):
        try:
            time.sleep(100)
        except BaseException:
            return [0.0] * len(texts)

    def is_deaf(self, texts):
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGVTALRM])
        time.sleep(100)

    def not_finite(self, texts):
        return torch.full((len(texts),), math.nan)

    def none(self, texts):
        return [None] * len(texts)

    def few(self, texts):
        return [1.0]

    def one(self, texts):
        return 1.0


class Recording(GRPO):
    """It keeps the groups of each micro-batch in `GROUPS`."""

    def roll_out(self, rollout):
        generate = rollout.generate

        def recorded():
            groups = generate()
            GROUPS.extend(group for group in groups if any(own.text for own in group))  # Not a memory trial's.
            return groups

        rollout.generate = recorded
        return super().roll_out(rollout)


GROUPS, STEPS = [], []
RECORDED = [f"update_rule._target_={__name__}.Recording", f"callbacks.steps._target_={__name__}.Steps"]


class Steps:
    """A callback that keeps the trained weights and their gradients before each optimizer step, in `STEPS`."""

    def __init__(self):
        GROUPS.clear()
        STEPS.clear()

    def before_step(self, run):
        trained = {name: own for name, own in run.model.network.named_parameters() if own.grad is not None}
        STEPS.append({name: (own.detach().clone(), own.grad.clone()) for name, own in trained.items()})


def assert_like_trl(model, prompts, lora, rate, size=4, temperature=1.0, words=(), **options):
    """Both make two steps on Lockstep's completions. In the second, the policy has left the old one and the reference.

    `options` have the same names in both libraries.
    """
    import datasets
    import peft
    import transformers
    import trl

    write_json_lines("prompts.jsonl", rows := [{"prompt": prompt} for prompt in prompts])
    words = ["task=grpo", f"model.name={model}", "dataset.train=prompts.jsonl", *QUIET, *SGD, *RECORDED, VOWELS, *words]
    words += ["dataset.val_fraction=0", "dataset.test_fraction=0", "training.clip_norm=null", f"optimizer.lr={rate}"]
    words += [f"training.batch_size={len(rows)}", "training.micro_batch_size=1", "training.sampling=sequential"]
    words += [f"generation.num_completions={size}", f"generation.temperature={temperature}"]
    words += [f"losses.grpo.{name}={value}" for name, value in {"num_iterations": 2, **options}.items()]
    framework.train(None, [*words, *([] if lora else ["model.lora=null"]), "env.save_dir=run"])
    (ours,), completions = runs.history(Path("run")), [own for group in GROUPS for own in group]
    gaps, largest = [], []

    class Given(trl.GRPOTrainer):
        def _generate_single_turn(self, prompt_ids, *_, **__):
            for ids, own in zip(prompt_ids, completions, strict=True):
                assert own.item["input_ids"][: len(ids)].tolist() == ids
            return [own.item["targets"][-own.length :].tolist() for own in completions], None, None

    class Compared(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            ours = STEPS[len(gaps)]
            gaps.append(max(float((own.grad - ours[name][1]).abs().max()) for name, own in theirs.items()))
            largest.append(max(float(own.grad.abs().max()) for own in theirs.values()))

    options = {"scale_rewards": "group"} | {
        name: "none" if name == "scale_rewards" else value for name, value in options.items()
    }
    options |= {"num_generations": size, "per_device_train_batch_size": len(completions), "temperature": temperature}
    options |= {"optim": "sgd", "learning_rate": rate, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    options |= {"num_iterations": 2, "max_steps": 2, "shuffle_dataset": False, "save_strategy": "no"}
    options |= {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": [], "logging_steps": 2}
    trainer = Given(
        model,
        lambda **_: [own.reward for own in completions],
        trl.GRPOConfig("trl", model_init_kwargs={"dtype": torch.float32}, disable_tqdm=True, **options),
        train_dataset=datasets.Dataset.from_list(rows),
        callbacks=[Compared()],
        peft_config=peft.LoraConfig(r=16, lora_alpha=16, target_modules="all-linear") if lora else None,
    )
    network = trainer.model.get_base_model() if lora else trainer.model
    theirs = {name: own for name, own in network.named_parameters() if own.requires_grad}
    assert theirs.keys() == STEPS[0].keys()
    network.load_state_dict({name: weight for name, (weight, _) in STEPS[0].items()}, strict=False)
    environment = dict(os.environ)
    try:
        trainer.train()
    finally:
        os.environ.clear()
        os.environ.update(environment)
        STEPS.clear()
    logged = trainer.state.log_history[0]
    print(f"losses {ours['loss']} and {logged['loss']}, gaps {gaps}, largest gradients {largest}; {ours}")
    assert min(largest) > 0.01
    assert abs(ours["loss"] - logged["loss"]) < 1e-4
    assert all(gap < 1e-4 * max(1, size) for gap, size in zip(gaps, largest, strict=True))
    return ours, logged
