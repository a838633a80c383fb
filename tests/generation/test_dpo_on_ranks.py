"""DPO on three workers, and across a kill, against the same run on one."""

import pytest

from tests.support import runs, writers
from tests.support.preferences import on, write_pairs
from tests.support.ranks import assert_finished, run_jobs

pytestmark = [pytest.mark.slow, pytest.mark.ranks, pytest.mark.timeout(600)]

LENGTH = ["training.batch_size=5", "training.micro_batch_size=2", "training.max_epochs=2", *writers.SGD]
EXACT = ["training.deterministic=true", "training.checkpoint_interval=1", "backend=ddp"]


def test_three_workers_and_a_kill_give_the_bits_of_one(tmp_path, models, start, warm):
    """An epoch's last update has one micro-batch, so two ranks have none. Sharded runs round otherwise."""
    write_pairs(rows := tmp_path / "rows.jsonl", 17)
    (empty := tmp_path / "empty.yaml").write_text("training: {seed: 0}\n")
    writers.write_chats("chats.jsonl", writers.conversations(8))
    chat = ["task=chat", *on(models / "llama", "chats.jsonl")[1:], "training.max_updates=2", "optimizer.lr=0.02"]
    runs.train(tmp_path / "chat", *chat, config=empty)
    usual = [*on(models / "llama", rows), *LENGTH, f"env.user_dir={runs.LAB}"]
    usual += ["callbacks.witness._target_=lab.faults.Witness"]
    jobs = {"new": usual, "whole": [*usual, "model.lora=null"], "on": [*usual, f"checkpoint.init_from={tmp_path}/chat"]}
    sharded = ["backend=fsdp", "backend.shard_modules=[LlamaDecoderLayer]"]
    listed = {f"{name}-ddp": [f"config={empty}", *words, *EXACT] for name, words in jobs.items()}
    listed |= {f"{name}-fsdp": [f"config={empty}", *words, *sharded] for name, words in jobs.items()}
    listed["killed"] = listed["on-ddp"]
    env = {"LAB_FAULT": "KILL:0:train:3"}
    assert start(warm, *listed["killed"], f"env.save_dir={tmp_path}/killed", env=env).wait() != 0
    assert runs.checkpoints(tmp_path / "killed")
    outcomes = run_jobs(tmp_path, 3, listed, deadline=400)
    for name, words in jobs.items():
        runs.train(tmp_path / name, *words, *EXACT, config=empty)
        assert_finished([*outcomes[f"{name}-ddp"], *outcomes[f"{name}-fsdp"]])
        runs.assert_same_bits(tmp_path / f"{name}-ddp", tmp_path / name)
        assert runs.gap(tmp_path / f"{name}-fsdp", tmp_path / name) < 1e-4
        assert runs.result(tmp_path / name)["val"]["loss"] < 0.68
    assert "Continuing from update" in runs.log_of(tmp_path / "killed")
    runs.assert_same_bits(tmp_path / "killed", tmp_path / "on")
