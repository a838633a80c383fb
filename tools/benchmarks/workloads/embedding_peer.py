"""One run of sentence-transformers' trainer at its defaults: python -m workloads.embedding_peer FOLDER MODEL"""

import json
import sys
from pathlib import Path

from workloads.post_training_peer import DeviceTimer, as_trainer_callback

BATCH_SIZE = 32


def main(folder: str, model_name: str) -> None:
    import datasets
    import sentence_transformers as library
    from sentence_transformers.sentence_transformer import losses

    timer = DeviceTimer()
    rows = list(map(json.loads, Path(folder, "train.jsonl").read_text(encoding="utf-8").splitlines()))
    model = library.SentenceTransformer(model_name)
    loss = losses.CoSENTLoss if "score" in rows[0] else losses.MultipleNegativesRankingLoss
    settings = library.SentenceTransformerTrainingArguments(
        "out", per_device_train_batch_size=BATCH_SIZE, num_train_epochs=1, save_strategy="no"
    )
    data = datasets.Dataset.from_list(rows)
    library.SentenceTransformerTrainer(
        model, settings, data, loss=loss(model), callbacks=[as_trainer_callback(timer)]
    ).train()
    timer.on_end()


if __name__ == "__main__":
    main(*sys.argv[1:])
