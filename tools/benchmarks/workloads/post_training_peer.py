"""One run of TRL at its defaults: python -m workloads.post_training_peer WORKLOAD FOLDER MODEL"""

import json
import sys
import zlib
from pathlib import Path
from typing import Any

from workloads.real import Timer

BATCH_SIZE, RATE = 8, 5e-5
PROMPTS, COMPLETIONS, NEW_TOKENS = 4, 8, 32  # These are GRPO's, for each update, prompt and completion.
LORA = {"r": 16, "lora_alpha": 16, "target_modules": "all-linear"}


def dpo(model: Any, rows: Any, settings: dict[str, Any], **arguments: Any) -> Any:
    import trl

    config = trl.DPOConfig(per_device_train_batch_size=BATCH_SIZE, train_sampling_strategy="sequential", **settings)
    return trl.DPOTrainer(model, args=config, train_dataset=rows, **arguments)


def hashed(texts: list[str], rows: Any = None) -> list[float]:
    """A reward that costs nothing, and with which no group ties."""
    return [zlib.crc32(text.encode()) / 2**32 for text in texts]


def grpo(model: Any, rows: Any, settings: dict[str, Any], **arguments: Any) -> Any:
    import trl

    def reward(completions: list[Any], **_: Any) -> list[float]:
        return hashed([turns[0]["content"] for turns in completions])

    sizes = {"num_generations": COMPLETIONS, "max_completion_length": NEW_TOKENS}
    sizes |= {"per_device_train_batch_size": COMPLETIONS, "gradient_accumulation_steps": PROMPTS}
    config = trl.GRPOConfig(shuffle_dataset=False, **sizes, **settings)
    return trl.GRPOTrainer(model, reward, args=config, train_dataset=rows, **arguments)


TRAINERS = {"dpo": dpo, "grpo": grpo}


class DeviceTimer(Timer):
    """A callback of Lockstep, which the peer calls too. On a GPU it waits for each update, and reads the GPU's peak."""

    def after_update(self, _: object = None) -> None:
        import torch

        if torch.cuda.is_available():
            torch.cuda.synchronize()
        super().after_update()

    def on_end(self, _: object = None, **scores: float) -> None:
        import torch

        on_gpu = {"megabytes": torch.cuda.max_memory_allocated() / 2**20} if torch.cuda.is_available() else {}
        super().on_end(**scores, **on_gpu)


def as_trainer_callback(timer: Timer) -> Any:
    import transformers

    class Timing(transformers.TrainerCallback):
        def on_epoch_begin(self, *_: Any, **__: Any) -> None:
            timer.on_start()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            timer.after_update()

    return Timing()


def main(name: str, folder: str, model_name: str) -> None:
    import datasets
    import peft
    import torch
    import transformers

    timer = DeviceTimer()

    settings = {"output_dir": "out", "num_train_epochs": 1, "learning_rate": RATE, "lr_scheduler_type": "constant"}
    if not torch.cuda.is_available():  # Its default of bf16 is several times slower than fp32 on most CPUs.
        settings |= {"use_cpu": True, "bf16": False}
    lines = Path(folder, "train.jsonl").read_text(encoding="utf-8").splitlines()
    torch.manual_seed(0)
    trainer = TRAINERS[name](
        transformers.AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32),
        datasets.Dataset.from_list(list(map(json.loads, lines))),
        settings,
        processing_class=transformers.AutoTokenizer.from_pretrained(model_name),
        peft_config=peft.LoraConfig(task_type="CAUSAL_LM", **LORA),
        callbacks=[as_trainer_callback(timer)],
    )
    trainer.train()
    timer.on_end()


if __name__ == "__main__":
    main(*sys.argv[1:])
