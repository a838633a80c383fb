"""Pairs of replies, and what TRL makes of them."""

from pathlib import Path

import torch

import framework
from tests.support import runs
from tests.support.multimodal import write_json_lines
from tests.support.writers import SGD, conversations

QUIET = ["loggers=null", "generation.max_new_tokens=4", "training.log_interval=1"]


def write_pairs(path, count=12, turns=2):
    """Each prompt has three replies, and so three pairs."""
    chats, others = conversations(count, turns), conversations(3 * count, seed=1)
    rows = []
    for number in range(count):
        *prompt, _ = chats[number // 3]
        replies = [
            [chat[1] | {"content": f"{chat[1]['content']} {rank}"}]
            for rank, chat in enumerate(others[number // 3 * 3 :][:3])
        ]
        better, worse = [(0, 1), (0, 2), (1, 2)][number % 3]
        rows.append({"prompt": prompt, "chosen": replies[better], "rejected": replies[worse]})
    write_json_lines(path, rows)
    return rows


def on(model, file):
    return ["task=dpo", f"model.name={model}", f"dataset.train={file}", f"dataset.val={file}", *QUIET]


class Seen:
    """A callback that keeps the trained weights and their gradients at the last update."""

    def before_step(self, run):
        trained = {name: own for name, own in run.model.network.named_parameters() if own.requires_grad}
        Seen.weights = {name: own.detach().clone() for name, own in trained.items()}
        Seen.gradients = {name: own.grad.clone() for name, own in trained.items()}


def assert_like_trl(model, rows, lora, rate, *words, **options):
    """Compare the second update, in which the policy has left the reference. Return the largest gaps."""
    import datasets
    import peft
    import transformers
    import trl

    write_json_lines("pairs.jsonl", rows)
    words = ["task=dpo", f"model.name={model}", "dataset.train=pairs.jsonl", *QUIET, *SGD, *words]
    words += ["dataset.val_fraction=0", "dataset.test_fraction=0", "training.clip_norm=null", "scheduler=null"]
    words += [f"optimizer.lr={rate}", "training.max_epochs=2", f"training.batch_size={len(rows)}"]
    words += [f"callbacks.seen._target_={__name__}.Seen", "training.micro_batch_size=2"]
    framework.train(None, [*words, *([] if lora else ["model.lora=null"]), "env.save_dir=run"])
    first, second = runs.history(Path("run"))

    def load():
        return transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)

    settings = trl.DPOConfig("trl", use_cpu=True, bf16=False, gradient_checkpointing=False, report_to=[], **options)
    trainer = trl.DPOTrainer(
        load(),
        None if lora else load(),
        settings,
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=transformers.AutoTokenizer.from_pretrained(model),
        peft_config=peft.LoraConfig(r=16, lora_alpha=16, target_modules="all-linear") if lora else None,
    )
    network = trainer.model.get_base_model() if lora else trainer.model
    theirs = {name: own for name, own in network.named_parameters() if own.requires_grad}
    assert theirs.keys() == Seen.weights.keys()
    network.load_state_dict(Seen.weights, strict=False)
    loss = trainer.compute_loss(trainer.model.train(), trainer.data_collator(list(trainer.train_dataset)))
    loss.backward()
    gaps = {
        "loss": abs(second["loss"] - loss.item()),
        "gradients": max(float((own.grad - Seen.gradients[name]).abs().max()) for name, own in theirs.items()),
    }
    largest = max(float(own.grad.abs().max()) for own in theirs.values())
    print(gaps, f"losses {first['loss']} and {second['loss']}, largest gradient {largest}")
    assert abs(first["loss"] - second["loss"]) > 0.01
    assert largest > 0.01
    assert gaps["loss"] < 1e-4 * max(1, loss.item())
    assert gaps["gradients"] < 1e-4 * max(1, largest)
