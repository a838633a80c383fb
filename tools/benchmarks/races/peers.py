"""One contender that is no `train` command: python -m peers JOB DATA INPUTS [OPTION...]. It runs until it is ended."""

import csv
import json
import sys
from pathlib import Path
from typing import Any

import torch
from clock import Clock
from torch import Tensor, nn

GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"
JOB, DATA, INPUTS, OPTIONS = sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]), sys.argv[4:]
TUNED = "tuned" in OPTIONS and GPU
PROMPTS, NEW_TOKENS = (64, 128) if GPU else (2, 4)
CLOCK = Clock()


def _clocked() -> list[Any]:
    import transformers

    class Clocked(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            CLOCK.after_update()

    return [Clocked()]


def _chats() -> list[dict[str, str]]:
    return list(map(json.loads, (INPUTS / "gsm8k.jsonl").read_text().splitlines()))


def banking77() -> None:
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(INPUTS / "bert")
    with open(DATA / "banking77/train.csv", newline="") as file:
        rows = list(csv.DictReader(file))
    classes = sorted({row["category"] for row in rows})
    encoded = [
        {**tokenizer(row["text"], truncation=True, max_length=128), "labels": classes.index(row["category"])}
        for row in rows
    ]
    model = transformers.AutoModelForSequenceClassification.from_pretrained(INPUTS / "bert", num_labels=77)
    tuned = {"bf16": True, "torch_compile_mode": "reduce-overhead", "dataloader_num_workers": 2}
    tuned |= {"torch_compile": True, "logging_nan_inf_filter": False, "dataloader_drop_last": True}
    arguments = transformers.TrainingArguments(
        "out", per_device_train_batch_size=32, num_train_epochs=5, save_strategy="no", **(tuned if TUNED else {})
    )
    padding = {"padding": "max_length", "max_length": 128} if TUNED else {}
    collator = transformers.DataCollatorWithPadding(tokenizer, **padding)
    transformers.Trainer(model, arguments, collator, encoded, callbacks=_clocked()).train()


def sft() -> None:
    import datasets
    import peft
    import transformers
    import trl

    name, has_lora = INPUTS / OPTIONS[0], "lora" in OPTIONS
    roles = {"prompt": "user", "completion": "assistant"}
    rows = [{key: [{"role": role, "content": row[key]}] for key, role in roles.items()} for row in _chats()]
    tuned = {"gradient_checkpointing": False, "dataloader_num_workers": 2, "use_liger_kernel": True}
    tuned |= {"logging_nan_inf_filter": False, "logging_steps": 100}
    settings = trl.SFTConfig(
        "out", per_device_train_batch_size=16, save_strategy="no", bf16=GPU, use_cpu=not GPU, **(tuned if TUNED else {})
    )
    dtype = torch.bfloat16 if has_lora and TUNED else torch.float32
    trl.SFTTrainer(
        transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype),
        settings,
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=transformers.AutoTokenizer.from_pretrained(name),
        peft_config=peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM") if has_lora else None,
        callbacks=_clocked(),
    ).train()


def photographs() -> None:
    import lightning
    import timm
    import torchvision

    torch.backends.cudnn.benchmark = TUNED
    transform = timm.data.create_transform(224, is_training=True, color_jitter=0, interpolation="bilinear")
    loader = torch.utils.data.DataLoader(
        torchvision.datasets.ImageFolder(INPUTS / "photos", transform),
        128 if GPU else 2,
        shuffle=True,
        drop_last=True,
        num_workers=(14 if TUNED else 8) if GPU else 0,
        pin_memory=GPU,
        persistent_workers=GPU,
    )

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            layout = torch.channels_last if TUNED else torch.contiguous_format
            self.network = timm.create_model("resnet50", num_classes=5).to(memory_format=layout)

        def training_step(self, batch: list[Tensor], _: int) -> Tensor:
            return nn.functional.cross_entropy(self.network(batch[0]), batch[1])

        def on_train_batch_end(self, *_: Any) -> None:
            CLOCK.after_update()

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.AdamW(self.parameters(), 1e-3, fused=TUNED or None)

    precision = "bf16-mixed" if TUNED else "32-true"
    lightning.Trainer(max_epochs=50, devices=1, barebones=TUNED, precision=precision).fit(Module(), loader)


def gpt() -> None:
    """A loop of the kind that speed runs use: the text on the GPU, bf16, compiled, and fused AdamW."""
    import transformers

    text = (DATA / "tiny-shakespeare/input.txt").read_text()
    codes = {character: number for number, character in enumerate(sorted(set(text)))}
    ids = torch.tensor([codes[character] for character in text], device=DEVICE)
    sizes = {"vocab_size": len(codes), "n_layer": 6 if GPU else 1, "n_head": 6, "n_embd": 384, "n_positions": 256}
    dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.2)
    config = transformers.GPT2Config(**sizes, **dropout, use_cache=False, activation_function="gelu_pytorch_tanh")
    model = transformers.GPT2LMHeadModel(config).to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused=True)

    @torch.compile(disable=not GPU)
    def loss_of(rows: Tensor) -> Tensor:
        with torch.autocast(DEVICE, torch.bfloat16, enabled=GPU):
            return nn.functional.cross_entropy(model(rows[:, :-1]).logits.flatten(0, 1).float(), rows[:, 1:].flatten())

    while True:
        starts = torch.randint(len(ids) - 257, (64 if GPU else 2, 1), device=DEVICE)
        loss_of(ids[starts + torch.arange(257, device=DEVICE)]).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        CLOCK.after_update()


def generate() -> None:
    """An update here is the answers to GSM8K's first prompts, from text to text."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(INPUTS / "llama1b", padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(INPUTS / "llama1b", dtype=torch.bfloat16).to(DEVICE)
    chats = [[{"role": "user", "content": row["prompt"]}] for row in _chats()[:PROMPTS]]
    lengths = {"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS}
    while True:
        inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
        tokens = model.generate(**inputs.to(DEVICE), **lengths, cache_implementation="static" if TUNED else None)
        tokenizer.batch_decode(tokens[:, -NEW_TOKENS:])
        CLOCK.after_update()


def predict() -> None:
    """Lockstep's side of `generate`: the model of a run of one update, in which all weights were trained."""
    import framework

    few = Path("few.jsonl")
    few.write_text("".join(json.dumps(row) + "\n" for row in _chats()[:4]))
    words = ["dataset=chat", f"dataset.train={few}", "dataset.val_fraction=0", "dataset.test_fraction=0"]
    words += ["objective=language_model", "model=causal_lm", f"model.name={INPUTS}/llama1b", "env.save_dir=run"]
    framework.train(None, [*words, "optimizer=sgd", "optimizer.momentum=0", "optimizer.lr=0", "training.max_updates=1"])
    if GPU:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    model = framework.load_model("run", device=DEVICE)
    prompts = [{"text": row["prompt"]} for row in _chats()[:PROMPTS]]
    while True:
        model.predict_batch(prompts, generation={"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS})
        CLOCK.after_update()


if __name__ == "__main__":
    torch.manual_seed(0)
    {job.__name__: job for job in (banking77, sft, photographs, gpt, generate, predict)}[JOB]()
