"""One run of sentence-transformers' trainer at its defaults: python -m workloads.embedding_peer FOLDER MODEL"""

import json
import sys
from pathlib import Path

from workloads.post_training_peer import DeviceTimer, as_trainer_callback

SCORED_BATCH_SIZE, PAIRS_BATCH_SIZE = 32, 16  # The pairs' passages are long, and 32 would need over 4 GB.


def main(folder: str, model_name: str) -> None:
    import datasets
    import sentence_transformers as library
    from sentence_transformers.sentence_transformer import losses

    timer = DeviceTimer()
    rows = list(map(json.loads, Path(folder, "train.jsonl").read_text(encoding="utf-8").splitlines()))
    model = library.SentenceTransformer(model_name)
    is_scored = "score" in rows[0]
    loss = losses.CoSENTLoss if is_scored else losses.MultipleNegativesRankingLoss
    size = SCORED_BATCH_SIZE if is_scored else PAIRS_BATCH_SIZE
    settings = library.SentenceTransformerTrainingArguments(
        "out", per_device_train_batch_size=size, num_train_epochs=1, save_strategy="no"
    )
    data = datasets.Dataset.from_list(rows)
    library.SentenceTransformerTrainer(
        model, settings, data, loss=loss(model), callbacks=[as_trainer_callback(timer)]
    ).train()
    timer.on_end()


if __name__ == "__main__":
    main(*sys.argv[1:])
