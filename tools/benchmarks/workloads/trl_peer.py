"""One run of TRL's SFTTrainer: python -m workloads.trl_peer WORKLOAD FOLDER MODE"""

import functools
import json
import sys
from pathlib import Path
from typing import Any

from workloads.real import LORA_RANK, WRITING_JOBS, Timer

# Its default of bf16 is left off, as slower than fp32 on most CPUs. Its `packing` would change an update's samples.
MODES: dict[str, dict[str, Any]] = {
    "default": {},
    "padding-free": {"gradient_checkpointing": False, "padding_free": True, "max_length": None},
    "grouped": {"gradient_checkpointing": False, "train_sampling_strategy": "group_by_length"},
}


def main(name: str, folder: str, mode: str) -> None:
    import datasets
    import peft
    import torch
    import transformers
    import trl

    job, timer = WRITING_JOBS[name], Timer()
    tokenizer = transformers.AutoTokenizer.from_pretrained(job.model)

    def rows(split: str) -> Any:
        pairs = list(map(json.loads, Path(folder, f"{split}.jsonl").read_text(encoding="utf-8").splitlines()))
        roles = {"prompt": "user", "completion": "assistant"}
        turns = [{key: [{"role": role, "content": pair[key]}] for key, role in roles.items()} for pair in pairs]
        return datasets.Dataset.from_list(turns if tokenizer.chat_template else pairs)

    class Timing(transformers.TrainerCallback):
        def on_epoch_begin(self, *_: Any, **__: Any) -> None:
            timer.on_start()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            timer.after_update()

    # It would group fewer batches at once in this short epoch than in a whole one, and so pad more.
    grouping = transformers.trainer_pt_utils
    grouping.get_length_grouped_indices = functools.partial(grouping.get_length_grouped_indices, mega_batch_mult=50)
    settings = trl.SFTConfig(
        "out",
        per_device_train_batch_size=job.batch_size,
        per_device_eval_batch_size=job.batch_size,
        num_train_epochs=1,
        learning_rate=job.rate,
        lr_scheduler_type="constant",
        use_cpu=True,
        bf16=False,
        **MODES[mode],
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(job.model, dtype=torch.float32)
    lora = peft.LoraConfig(r=LORA_RANK, task_type="CAUSAL_LM")
    trainer = trl.SFTTrainer(
        model, settings, None, rows("train"), rows("test"), tokenizer, peft_config=lora, callbacks=[Timing()]
    )
    trainer.train()
    timer.on_end(loss=trainer.evaluate()["eval_loss"])


if __name__ == "__main__":
    main(*sys.argv[1:])
