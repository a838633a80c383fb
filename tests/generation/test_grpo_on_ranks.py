"""GRPO on three workers, against the same run on one."""

import pytest

from tests.support import rewards, runs
from tests.support.processes import BIN
from tests.support.ranks import assert_finished, run_jobs
from tests.support.warm_train import MODEL_LIBRARIES, NO_UNLOADING, shared

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600), pytest.mark.xdist_group("grpo on ranks")]

EXACT = ["training.deterministic=true", "losses.grpo.beta=0.1", "losses.grpo.num_iterations=2", "optimizer.lr=0.01"]
PLAIN = ["training.micro_batch_size=1", "optimizer=sgd", "optimizer.lr=0.1"]
WHOLE = [*PLAIN, "model.lora=null", "losses.grpo.beta=0.1"]
SHARDED = ["backend=fsdp", "backend.shard_modules=[LlamaDecoderLayer]"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("grpo")


@pytest.fixture(scope="module")
def config(folder, models):
    """An epoch has batches of five prompts, five and one, so that two of three workers then have none."""
    rewards.write_prompts(folder / "prompts.jsonl", 11)
    path = folder / "grpo.yaml"
    path.write_text(f"""
defaults: [{{task: grpo}}]
env: {{user_dir: {runs.LAB}}}
model: {{name: {models / "llama"}}}
dataset: {{train: {folder / "prompts.jsonl"}, val: {folder / "prompts.jsonl"}}}
rewards: {{mine: {{_target_: {rewards.__name__}.witnessed}}}}
callbacks: {{witness: {{_target_: lab.faults.Witness}}}}
loggers: null
generation: {{max_new_tokens: 20, num_completions: 3}}
training: {{batch_size: 5, max_epochs: 2, max_updates: 4, log_interval: 2}}
""")
    return path


@pytest.fixture(scope="module")
def three(folder, config):
    jobs = {
        "exact": EXACT,
        "buckets": [*PLAIN, "backend=ddp", "backend.bucket_mb=0.001"],
        "sharded": [*WHOLE, *SHARDED],
    }
    jobs["sharded auto"] = [*SHARDED, "training.max_updates=1", "losses.grpo.beta=0.1"]
    for fault in ("raises", "backtracks"):
        faulty = f"rewards.mine={{_target_:{rewards.__name__}.Faulty,fault:{fault}}}"
        jobs[fault] = [*PLAIN, faulty, "distributed.reward_timeout=2", "training.sampling=sequential"]
    return run_jobs(folder, 3, {name: [f"config={config}", *words] for name, words in jobs.items()})


@pytest.fixture(scope="module")
def exact(folder, config):
    runs.train(folder / "one", *EXACT, config=config)
    return folder / "one"


def sampled(run):
    return sorted((event["answer"], event["texts"]) for event in runs.events(run, "texts"))


def test_three_workers_give_the_bits_and_the_texts_of_one(three, folder, exact):
    assert_finished(three["exact"])
    runs.assert_same_bits(folder / "exact", exact)
    assert sampled(folder / "exact") == sampled(exact)
    assert sum(len(texts) == 3 for _, texts in sampled(exact)) == 16


@pytest.mark.parametrize(("name", "words"), [("buckets", PLAIN), ("sharded", WHOLE)])
def test_other_backends_differ_by_rounding(three, folder, config, name, words):
    assert_finished(three[name] + three["sharded auto"])
    runs.train("one", *words, config=config)
    assert sampled(folder / name) == sampled("one")
    assert runs.gap(folder / name, "one") < 1e-5
    runs.assert_same_history(folder / name, "one", 1e-3)


@pytest.mark.parametrize(("name", "said"), [("raises", "failed"), ("backtracks", "gave no answer within 2 s")])
def test_a_failing_reward_stops_every_worker(three, name, said):
    for outcome in three[name]:
        assert outcome["code"] == 1
        assert outcome["error"].startswith("rank 2 on ")
        assert f"rewards.mine {said} for " in outcome["error"]
        assert "prompts.jsonl:3" in outcome["error"]


@pytest.fixture
def launch(start, config, tmp_path):
    def launch(*words, fault=""):
        program, words = [shared(*MODEL_LIBRARIES).python, BIN / "train"], [f"config={config}", *words]
        variables = {"LAB_EVENTS": runs.events_folder(tmp_path / "run"), "LAB_FAULT": fault, **NO_UNLOADING}
        return start(*program, *words, f"env.save_dir={tmp_path / 'run'}", env=variables)

    return launch


def test_a_killed_worker_changes_nothing(launch, exact, config, tmp_path):
    command = launch(*EXACT, "launcher.nproc_per_node=3", fault="KILL:1:train:2")
    assert "has saved update 2." in command.expect(1, deadline=200)
    command.assert_leaves_nothing()
    runs.train(tmp_path / "run", *EXACT, config=config)
    runs.assert_same_bits(tmp_path / "run", exact)
    assert {repr(own) for own in sampled(tmp_path / "run")} == {repr(own) for own in sampled(exact)}


def test_a_reward_that_cannot_be_interrupted_ends_a_lone_worker(launch):
    faulty = f"rewards.mine={{_target_:{rewards.__name__}.Faulty,fault:is_deaf}}"
    output = launch(faulty, "distributed.reward_timeout=0.5").expect(1, deadline=90)
    assert "rewards.mine gave no answer within 0.5 s for " in output
