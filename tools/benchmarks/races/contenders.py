"""The races. Lockstep gets the job, the length of the run and the clock, and no key that is about speed."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Contender:
    arguments: list[str]  # Of Python.
    warm: int  # Updates before the clock starts.
    timed: int


@dataclass(frozen=True)
class Race:
    inputs: set[str]
    contenders: dict[str, Contender]  # The first is the peer at its defaults, which the others are compared with.


def races(data: Path, inputs: Path, small: bool) -> dict[str, Race]:
    def ours(warm: int, timed: int, *words: str) -> Contender:
        undisturbed = ["training.evaluation_interval=100000", "training.checkpoint_interval=100000"]
        clocked = ["env.save_dir=run", "callbacks.clock._target_=clock.Clock", *undisturbed]
        return Contender(["-m", "framework", *clocked, *words], warm, timed)

    def peer(warm: int, timed: int, job: str, *options: str) -> Contender:
        return Contender(["-m", "peers", job, str(data), str(inputs), *options], warm, timed)

    def chat(model: str, *lora: str) -> Race:
        words = ["dataset=chat", f"dataset.train={inputs}/gsm8k.jsonl", "objective=language_model", "model=causal_lm"]
        words += [f"model.name={inputs}/{model}", "training.batch_size=16", "training.clip_norm=1"]
        words += ["model.lora={r:16,target_modules:all-linear}"] if lora else []
        contenders = {
            "TRL": peer(10, 15, "sft", model, *lora),
            "TRL, tuned, with Liger": peer(10, 20, "sft", model, *lora, "tuned"),
            "Lockstep": ours(100, 90, *words, "training.max_updates=5000"),
            "Lockstep, a run of 400 updates": ours(100, 90, *words, "training.max_updates=400"),
        }
        return Race({model, "gsm8k.jsonl"}, contenders)

    texts = ["dataset=annotations", f"dataset.train={data}/banking77/train.csv", "dataset.columns.label=category"]
    texts += ["model=text_only", f"model.text_encoder.name={inputs}/bert", "training.clip_norm=1"]
    photos = ["dataset=image_folder", f"dataset.root={inputs}/photos", "dataset.image_processor.size=224"]
    photos += ["dataset.image_processor.train=[RandomResizedCrop,RandomHorizontalFlip]", "model=image_only"]
    photos += ["model.image_encoder.name=resnet50", "model.image_encoder.pretrained=false", "training.drop_last=true"]
    photos += [f"training.batch_size={2 if small else 128}"]
    sizes = {"n_layer": 1 if small else 6, "n_head": 6, "n_embd": 384, "n_positions": 256}
    sizes |= dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.2)
    gpt = ["config=shakespeare", f"dataset.root={data}/tiny-shakespeare", f"training.batch_size={2 if small else 64}"]
    gpt += ["training.max_updates=5000", "optimizer.lr=1e-3", *(f"model.config.{k}={v}" for k, v in sizes.items())]
    return {
        "sft-135m": chat("llama135m"),
        "lora-1b": chat("llama1b", "lora"),
        "banking77": Race(
            {"bert"},
            {
                "Trainer": peer(20, 100, "banking77"),
                "Trainer, bf16 and compiled": peer(20, 100, "banking77", "tuned"),
                "Lockstep": ours(120, 100, *texts, "training.max_epochs=5"),
            },
        ),
        "photographs": Race(
            {"photos"},
            {
                "Lightning": peer(10, 60, "photographs"),
                "Lightning, tuned": peer(10, 80, "photographs", "tuned"),
                "Lockstep": ours(20, 200, *photos, "training.max_epochs=90"),
                "Lockstep, a run of 5 epochs": ours(20, 200, *photos, "training.max_epochs=5"),
            },
        ),
        "gpt": Race(set(), {"A compiled loop": peer(20, 100, "gpt"), "Lockstep": ours(130, 200, *gpt)}),
        "generation": Race(
            {"llama1b", "gsm8k.jsonl"},
            {
                "generate": peer(1, 2, "generate"),
                "generate, static cache": peer(2, 2, "generate", "tuned"),
                "Lockstep": peer(2, 4, "predict"),
            },
        ),
    }
