"""One run of sentence-transformers' trainer at its defaults: python -m workloads.embedding_peer FOLDER MODEL"""

import json
import sys
from pathlib import Path
from typing import Any

from workloads.post_training_peer import DeviceTimer

BATCH_SIZE = 32


def main(folder: str, model_name: str) -> None:
    import datasets
    import sentence_transformers as library
    import transformers
    from sentence_transformers.sentence_transformer import losses

    timer = DeviceTimer()

    class Timing(transformers.TrainerCallback):
        def on_epoch_begin(self, *_: Any, **__: Any) -> None:
            timer.on_start()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            timer.after_update()

    rows = list(map(json.loads, Path(folder, "train.jsonl").read_text(encoding="utf-8").splitlines()))
    model = library.SentenceTransformer(model_name)
    loss = losses.CoSENTLoss if "score" in rows[0] else losses.MultipleNegativesRankingLoss
    settings = library.SentenceTransformerTrainingArguments(
        "out", per_device_train_batch_size=BATCH_SIZE, num_train_epochs=1, save_strategy="no"
    )
    data = datasets.Dataset.from_list(rows)
    library.SentenceTransformerTrainer(model, settings, data, loss=loss(model), callbacks=[Timing()]).train()
    timer.on_end()


if __name__ == "__main__":
    main(*sys.argv[1:])
