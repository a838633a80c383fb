"""The docs' commands that start several processes, run on the test cluster."""

import json
import os
import re

import pytest

import framework
from tests.support import docs, preferences, rewards, runs, tagged, text_pairs, writers
from tests.support.generated import write_photos
from tests.support.multimodal import write_csv
from tests.support.processes import BIN, ROOT

pytestmark = pytest.mark.cluster

LINES = [line for page in docs.PAGES for line in docs.commands(page) if docs.runner_of(line, page) == "cluster"]
# Lines marked "# on HOST" run together.
TOGETHER = [line for line in LINES if "# on " in line]
GROUPS = [TOGETHER, *([line] for line in LINES if line not in TOGETHER and not line.startswith("python"))]
REAL_WORK = [line for line in LINES if "real_work.py" in line]
LANGUAGE_MODELS = [line for line in LINES if "language_models.py" in line]
POST_TRAINING = [line for line in LINES if "post_training.py" in line]
TEXT_TASKS = [line for line in LINES if "text_tasks.py" in line]
SERVING = [line for line in LINES if "serving.py" in line]
TOOLS = {
    "tools/chaos.py": (
        ["--faults=3", "--strikes=1", "--lanes=1"],
        r"[34] faults struck in \d trials, of which 0 failed",
    ),
    "tools/benchmarks/coordinator.py": (["--seconds=3"], r"\| 1,024 \| [\d,]+ \|"),
    "tools/benchmarks/fixed_order.py": (["convnet", "--rounds=1", "--scale=0.1"], r"convnet \| fixed order \| \d+ \|"),
    "tools/benchmarks/rescue_cost.py": (["--scale=0.01", "--cases=1"], r"MLP on digits \| [\d.]+ \|"),
    "tools/benchmarks/loading_memory.py": (["--width=64", "--layers=2", "--cases=1"], r"Into shards \| 2 \| -?\d+ "),
    "tools/benchmarks/evaluation_memory.py": (["--images=3"], r"30 images: \d+ MB. Ratio: [\d.]+"),
    "tools/benchmarks/annotations.py": (["2000"], r"each rank loads +[\d.]+ s .* adds \d+ MB"),
    "tools/benchmarks/tables.py": (["2000"], r"2,000 rows of sales.parquet +[\d.]+ s of CPU"),
    "tools/benchmarks/batch_sampler.py": (["100000"], r"weighted +plan +[\d.]+ ms"),
    "tools/benchmarks/speed.py": (
        ["mlp", "--rounds=1", "--scale=0.1"],
        r"lightning, tuned .*\nPeak memory: .*\nThe losses are alike",
    ),
    "tools/benchmarks/search.py": (["--seeds=0", "--trials=2", "--epochs=2"], r"\| 0 \| [\d.]+ \|"),
    "tools/benchmarks/sweep_dry_run.py": (["20"], r"20 trials: the dry run [\d.]+ s"),
    "tools/benchmarks/fsdp_memory.py": (["model.width=512"], r"meta_init .* against ddp: [\d.]+"),
    "tools/benchmarks/elastic_recovery.py": (["lockstep"], r"first node killed, lockstep +[\d.]+ s"),
}


@pytest.mark.parametrize("lines", GROUPS, ids=lambda lines: lines[0][:70])
def test_a_documented_launch(cluster, start, tmp_path, lines):
    env = {"PATH": f"{cluster.client('srun').parent}:{BIN}:{os.environ['PATH']}"}
    env |= {
        "OMPI_ALLOW_RUN_AS_ROOT": 1,
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": 1,
        "OMPI_MCA_hwloc_base_binding_policy": "none",
    }
    hosts = [line.partition("# on ")[2] or "login" for line in lines]
    for command in [
        start(*cluster.on(host), *docs.shortened(line), env=env) for host, line in zip(hosts, lines, strict=True)
    ]:
        output = command.expect(0)
    if lines[0].startswith("lockstep verify"):
        assert "Verification passed" in output
    elif "lockstep doctor" in lines[0]:
        assert "Workers: 2, nodes: 2. Every rank has reached rank 0." in output
    else:
        (run,) = [status.parent for status in tmp_path.rglob("status.json")]
        assert runs.status(run)["state"] == "finished"
        assert runs.status(run)["world_size"] > 1 or "elastic" in lines[0]


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    "line",
    [
        pytest.param(line, marks=pytest.mark.benchmark if "tools/benchmarks/" in line else ())
        for line in LINES
        if line.startswith("python") and line not in REAL_WORK + LANGUAGE_MODELS + POST_TRAINING + TEXT_TASKS + SERVING
    ],
)
def test_a_documented_tool(start, line):
    _, script, *words = line.split()
    shortening, expected = TOOLS[script]
    assert re.search(expected, start(BIN / "python", ROOT / script, *words, *shortening).expect(0, deadline=550))


@pytest.mark.benchmark
@pytest.mark.timeout(600)
@pytest.mark.parametrize("line", REAL_WORK)
def test_the_benchmark_of_real_work(start, tmp_path, line):
    for photo in write_photos(tmp_path / "flower_photos", ("blue", "green", "grey", "red", "white"), 32).glob("*/*"):
        photo.rename(photo.with_suffix(".jpg"))
    _, script, *words = line.split()
    shortening = ["flowers-resnet", "--rounds=1", "--updates=1"]
    output = start(BIN / "python", ROOT / script, *words, *shortening).expect(0, 550)
    assert re.search(r"Lightning, best +[\d.]+ ", output)


@pytest.mark.benchmark
@pytest.mark.timeout(600)
@pytest.mark.parametrize("line", LANGUAGE_MODELS)
def test_the_benchmark_of_language_models(start, tmp_path, line):
    (tmp_path / "E2E").mkdir()
    write_csv(tmp_path / "E2E" / "trainset.csv", [{"mr": f"name[{number}]", "ref": "A pub."} for number in range(32)])
    _, script, *words = line.split()
    output = start(BIN / "python", ROOT / script, *words, "e2e", "--rounds=1", "--updates=1").expect(0, 550)
    assert re.search(r"TRL, grouped +[\d.]+ ", output)


@pytest.mark.benchmark
@pytest.mark.parametrize("line", POST_TRAINING)
def test_the_benchmark_of_post_training(start, tmp_path, line):
    _, script, data, *words = line.split()
    (tmp_path / data / "oasst1-pairs").mkdir(parents=True)
    preferences.write_pairs(tmp_path / data / "oasst1-pairs" / "train.jsonl", 18)
    rewards.write_gsm8k(tmp_path / data / "gsm8k")
    writers.save_models(tmp_path)
    output = start(BIN / "python", ROOT / script, data, *words, f"--model={tmp_path / 'llama'}").expect(0, 280)
    assert re.search(r"TRL +[\d.]+ ", output)


@pytest.mark.benchmark
@pytest.mark.parametrize("line", TEXT_TASKS)
def test_the_benchmark_of_text_tasks(start, tmp_path, line):
    _, script, data, *words = line.split()
    for name in ("cxc-sts", "xquad", "wnut17"):
        (tmp_path / data / name).mkdir(parents=True)
    write_csv(tmp_path / data / "cxc-sts" / "val.csv", text_pairs.scored(32))
    paragraphs = [{"context": row["positive"], "qas": [{"question": row["anchor"]}]} for row in text_pairs.triplets(32)]
    (tmp_path / data / "xquad" / "xquad.en.json").write_text(json.dumps({"data": [{"paragraphs": paragraphs}]}))
    for name in ("wnut17train.conll", "emerging.dev.conll"):
        (tmp_path / data / "wnut17" / name).write_text(tagged.conll(tagged.sentences(16)))
    shortening = [f"--model={text_pairs.save_encoder(tmp_path / 'encoder')}", "--updates=1"]
    output = start(BIN / "python", ROOT / script, data, *words, *shortening).expect(0, 280)
    assert re.search(r"(sentence-transformers|Trainer) +[\d.]+ ", output)


@pytest.mark.benchmark
@pytest.mark.parametrize("line", SERVING)
def test_the_benchmark_of_serving(start, tmp_path, line):
    _, script, run, table = line.split()
    (tmp_path / table).parent.mkdir()
    write_csv(table, [{"text": f"word {number}", "label": number % 2} for number in range(40)])
    words = ["dataset=annotations", f"dataset.train={table}", "model=text_only", "model/text_encoder=bag_of_words"]
    framework.train(None, [*words, "training.max_updates=1", f"env.save_dir={run}"])
    assert re.search(r"\| 32 \| 32 \| \d+ ", start(BIN / "python", ROOT / script, run, table).expect(0))
