"""Models that write on several ranks, behind one launch each, against the same run on one."""

import pytest

from tests.support import runs, writers
from tests.support.multimodal import CONV
from tests.support.ranks import assert_finished, run_jobs
from tests.support.writers import SGD, conversations, on, write_chats

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600), pytest.mark.xdist_group("writers on ranks")]

LENGTH = [*SGD, "training.max_updates=3", "training.batch_size=4", "training.micro_batch_size=2", "metrics=rouge"]
LORA = ["model.lora={target_modules:all-linear,lora_dropout:0.1}"]
SHARDED = {
    "llama": "[LlamaDecoderLayer,network.lm_head]",
    "sampled": "[GPT2Block]",
    "t5": "[T5Block]",
    "llava": "[LlamaDecoderLayer,CLIPEncoderLayer]",
    "joined": "[LlamaDecoderLayer,Conv2d]",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("writers")


@pytest.fixture(scope="module")
def jobs(folder, models):
    """In the order of the file, the first rank gets every image, and the second none."""
    writers.write_pictures(folder)
    write_chats(folder / "turns.jsonl", conversations(9, turns=3))
    write_chats(folder / "pairs.jsonl", conversations(9))
    (folder / "empty.yaml").write_text("training: {seed: 0}\n")
    pictures = folder / "pictures.jsonl"
    joined = [*on(models / "llama", pictures, "image_to_text"), *CONV, "model.image_tokens=3"]
    joined += ["dataset.image_processor={_target_:framework.data.ImageProcessor,size:16}"]
    own = {
        "llama": [*on(models / "llama", folder / "turns.jsonl"), *LORA, "model.activation_checkpointing=true"],
        # Its longer prompts leave no room for so many tokens, and are written in rounds.
        "sampled": [*on(models / "gpt2", folder / "pairs.jsonl"), "generation={do_sample:true,max_new_tokens:124}"],
        "t5": [*on(models / "t5", folder / "pairs.jsonl", "seq2seq"), *LORA, "generation.num_beams=2"],
        "llava": [*on(models / "llava", pictures, "image_to_text"), *LORA, "training.sampling=sequential"],
        "joined": [*joined, "training.sampling=sequential"],
    }
    return {name: [*words, *LENGTH, "training.evaluation_interval=9"] for name, words in own.items()}


@pytest.fixture(scope="module")
def two(folder, jobs):
    listed = {}
    for name, words in jobs.items():
        for backend, own in {
            "ddp": ["backend.bucket_mb=0.001"],
            "fsdp": [f"backend.shard_modules={SHARDED[name]}"],
        }.items():
            job = [f"config={folder / 'empty.yaml'}", *words, f"backend={backend}", *own]
            listed |= {f"{name}-{backend}#first": [*job, "training.max_updates=1"]} if name == "llama" else {}
            listed[f"{name}-{backend}"] = job
            listed[f"{name}-{backend}#predict"] = [*job, "run_type=predict", "prediction.split=val"]
    return run_jobs(folder, 2, listed, deadline=240)


@pytest.mark.parametrize("name", SHARDED)
def test_two_ranks_give_the_weights_and_texts_of_one(folder, jobs, two, name):
    alone = runs.train(folder / name, *jobs[name], config=folder / "empty.yaml")
    texts = writers.predictions(folder / name)
    for backend in ("ddp", "fsdp"):
        assert_finished([*two[f"{name}-{backend}"], *two[f"{name}-{backend}#predict"]])
        assert runs.gap(folder / name, folder / f"{name}-{backend}") < 1e-5
        assert two[f"{name}-{backend}"][0]["result"]["val"] == pytest.approx(alone["val"], rel=1e-4)
        assert runs.json_lines(folder / f"{name}-{backend}" / "predictions" / "val.jsonl") == texts


def test_spawned_loader_workers_give_the_same_result(folder, jobs):
    workers = [
        "training.num_workers=1",
        "training.worker_start_method=spawn",
        "dataset.val=null",
        "dataset.val_fraction=0",
        "dataset.test_fraction=0",
    ]
    for name, words in (("spawned", workers), ("own", [*workers, "training.num_workers=0"])):
        runs.train(folder / name, *jobs["llava"], *words, config=folder / "empty.yaml")
    assert runs.gap(folder / "spawned", folder / "own") == 0
