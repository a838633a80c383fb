"""Tensor parallelism and replicas on four ranks, against one process."""

import pytest

from tests.support import runs, writers
from tests.support.ranks import assert_finished, run_jobs

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("layouts"), pytest.mark.timeout(500)]

LAYERS = ["backend=fsdp", "backend.shard_modules=['network.model.layers.*']"]
SPLIT, COPIES = [*LAYERS, "backend.tensor_parallel=2"], [*LAYERS, "backend.replicas=2"]
QWEN = "{model_type:qwen3,hidden_size:16,intermediate_size:16,num_hidden_layers:1,head_dim:4,num_attention_heads:4,"
QWEN += "num_key_value_heads:2,tie_word_embeddings:true}"
STACK = ["model={_target_:lab.parts.Stack}", "training.max_updates=4", "training.clip_norm=0.1"]
OWN = [*STACK, "backend=fsdp", "backend.tensor_parallel=2"]
PLAN = "backend.tensor_plan={up:colwise,down:rowwise}"
ATTENDING = ["model={_target_:lab.parts.Attending}", "training.max_updates=4"]
HEADS = [*ATTENDING, *OWN[-2:], "backend.tensor_plan={query:colwise,value:colwise,out:rowwise}"]
GATHERED = "backend.tensor_plan={query:colwise_gather_output,value:colwise_gather_output,out:rowwise_split_input}"


def writer(folder):
    return [
        *(
            "config=digits",
            "scheduler=null",
            "loggers=null",
            *writers.on(folder / "models/llama", folder / "chats.jsonl"),
        ),
        *("training.batch_size=10", "training.micro_batch_size=3", "training.max_updates=6", "training.clip_norm=0.5"),
        *("optimizer={_target_:torch.optim.AdamW,lr:1e-3,eps:1e-4}", "generation.max_new_tokens=4", "metrics=bleu"),
        *("training.log_interval=2", "callbacks.ema={_target_:framework.training.EMA,decay:0.5}"),
    ]


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    folder = tmp_path_factory.mktemp("layouts")
    writers.save_models(folder / "models")
    writers.write_chats(folder / "chats.jsonl", writers.conversations(25))
    llama, half = writer(folder), "training.max_updates=3"
    qwen = [*llama, "model.name=null", f"dataset.tokenizer={folder}/models/llama", f"model.config={QWEN}", half]
    jobs = {
        "split": [*llama, *SPLIT, "training.meta_init=true"],
        "copies": [*llama, *COPIES],
        "split-copies#1": [*llama, *SPLIT, half],
        "split-copies#2": [*llama, *COPIES],
        "copies-both#1": [*llama, *COPIES, half],
        "copies-both#2": [*llama, *SPLIT, "backend.replicas=2", "backend.activation_checkpointing=true"],
        "copies-split#1": [*llama, *COPIES, half],
        "copies-split#2": [*llama, *SPLIT],
        "tested": [*llama, *SPLIT, "run_type=val", f"checkpoint.init_from={folder}/copies"],
        "qwen": [*qwen, *SPLIT],
        "own": [*OWN, PLAN, "optimizer.momentum=0.9"],
        "heads": [*llama, *LAYERS, "backend.tensor_parallel=4"],
        "world": [*llama, *LAYERS, "backend.tensor_parallel=3"],
        "no plan": OWN,
        "wrong plan": [*OWN, PLAN, "model.scaled=true"],
        "attending": [*HEADS, "backend.shard_modules=[query,out]"],
        "gathered": [*HEADS, "model.flaw='head count'", GATHERED],
        "bf16": [*HEADS, "training.precision=bf16"],
        **{flaw: [*HEADS, f"model.flaw='{flaw}'"] for flaw in ("head count", "fused", "fixed shape", "random")},
        "new plan": [*HEADS, "model.flaw='head count'", "run_type=val", f"checkpoint.init_from={folder}/gathered"],
        "killed": [*OWN, PLAN, "fault=raise:3:train:2"],
    }
    outcomes = run_jobs(folder, 4, jobs)
    for name, words in (("llama", llama), ("qwen", qwen)):
        runs.train(folder / f"one-{name}", *words[1:], config="digits")
    runs.train(folder / "one-own", *STACK)
    runs.train(folder / "one-attending", *ATTENDING)
    return folder, outcomes


@pytest.mark.parametrize("name", ["split", "copies", "split-copies", "copies-split", "copies-both", "qwen", "own"])
def test_a_layout_gives_one_processs_result_and_continues_anothers_checkpoint(lab, name):
    folder, outcomes = lab
    assert_finished([rank for job, ranks in outcomes.items() if job.partition("#")[0] == name for rank in ranks])
    reference = folder / f"one-{name if name in ('qwen', 'own') else 'llama'}"
    assert runs.gap(folder / name, reference) < 1e-5
    assert runs.result(folder / name)["val"] == pytest.approx(runs.result(reference)["val"], rel=1e-5)
    expected = {(row["update"], row["split"]): row["loss"] for row in runs.history(reference)}
    found = {(row["update"], row["split"]): row["loss"] for row in runs.history(folder / name)}
    assert {key: found[key] for key in expected} == pytest.approx(expected, rel=1e-5)


def test_a_users_plan_for_attention_passes_its_check_where_it_fits(lab):
    folder, outcomes = lab
    assert_finished([rank for name in ("attending", "gathered", "bf16", "random") for rank in outcomes[name]])
    assert max(runs.gap(folder / name, folder / "one-attending") for name in ("attending", "gathered")) < 1e-5


def test_exported_weights_load_into_split_layers(lab):
    folder, outcomes = lab
    assert outcomes["tested"][0]["result"]["val"] == pytest.approx(runs.result(folder / "copies")["val"], rel=1e-5)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("heads", "is 4, and does not divide the number of key-value heads, 2. On these workers, these would: 1, 2."),
        ("world", "is 3, and does not divide 4 workers. These would: 1, 2, 4."),
        ("no plan", "the model has no plan of its own"),
        ("wrong plan", "different gradients for gain"),
        ("head count", "out gets other values than on one process"),
        ("new plan", "out gets other values than on one process"),
        ("fused", "out gets other values than on one process"),
        ("fixed shape", "the model runs whole, but split it raises"),
    ],
)
def test_a_layout_that_does_not_fit_is_refused(lab, name, words):
    assert [(rank["code"], words in rank["error"]) for rank in lab[1][name]] == [(2, True)] * 4, lab[1][name]


def test_each_layout_leaves_nothing(lab):
    assert [rank["code"] for rank in lab[1]["killed"]] == [1] * 4
    assert {name: rank["left"] for name, ranks in lab[1].items() for rank in ranks if rank["left"]} == {}
