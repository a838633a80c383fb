"""One run of transformers' Trainer on tagged tokens, at its defaults: python -m workloads.tagging_peer FOLDER MODEL"""

import json
import sys
from pathlib import Path
from typing import Any

from workloads.post_training_peer import DeviceTimer, as_trainer_callback

BATCH_SIZE = 16


def main(folder: str, model_name: str) -> None:
    import transformers

    rows = list(map(json.loads, Path(folder, "train.jsonl").read_text(encoding="utf-8").splitlines()))
    tags = sorted({tag for row in rows for tag in row["tags"]})
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_name, add_prefix_space=True)

    def encoded(row: dict[str, Any]) -> dict[str, Any]:
        """As in the library's guide, a word's first token has its tag."""
        inputs = tokenizer(row["tokens"], is_split_into_words=True, truncation=True)
        words = zip(inputs.word_ids(), [None, *inputs.word_ids()], strict=False)
        labels = [-100 if word in (None, before) else tags.index(row["tags"][word]) for word, before in words]
        return {**inputs, "labels": labels}

    model = transformers.AutoModelForTokenClassification.from_pretrained(
        model_name, num_labels=len(tags), ignore_mismatched_sizes=True
    )
    settings = transformers.TrainingArguments(
        "out", per_device_train_batch_size=BATCH_SIZE, num_train_epochs=1, save_strategy="no"
    )
    collator, timer = transformers.DataCollatorForTokenClassification(tokenizer), DeviceTimer()
    transformers.Trainer(
        model, settings, collator, list(map(encoded, rows)), callbacks=[as_trainer_callback(timer)]
    ).train()
    timer.on_end()


if __name__ == "__main__":
    main(*sys.argv[1:])
