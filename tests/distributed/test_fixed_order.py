"""`training.deterministic=true`: the same bits at any world size."""

import math
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import yaml

import framework
from framework.distributed.fixed_order import FixedOrder, OrderedSum
from tests.comparison.cases import write_config
from tests.step import cases
from tests.support import runs
from tests.support.launches import await_update, lab_command
from tests.support.multimodal import write_csv
from tests.support.ranks import assert_finished, run_jobs

EXACT = ["training.deterministic=true", "training.log_interval=3"]
# Seven micro-batches, and three in an epoch's last batch, which leaves ranks idle.
SEVEN = [*EXACT, "training.batch_size=21", "training.micro_batch_size=3", "dataset.size=50", "dataset.val_size=29"]
SEVEN += ["dataset.test_size=8", "training.max_updates=10", "training.evaluation_interval=4"]
FULL = [*SEVEN, "model.norm=true", "training.clip_norm=0.3", "optimizer={_target_:torch.optim.AdamW,lr:0.05}"]
FULL += ["callbacks.ema={_target_:framework.training.EMA,decay:0.9}"]
BRANCHING = ["model={_target_:lab.parts.Branching}", "losses.own={_target_:framework.losses.ModelLoss,weight:0.01}"]
PAIRED = [*SEVEN, "model={_target_:lab.parts.Paired}", "losses.pairs={_target_:framework.losses.Contrastive}"]
STREAM = [*EXACT, "training.micro_batch_size=2", "training.max_updates=10"]
STREAM += ["dataset={_target_:lab.parts.Streams,kind:sharded}"]
PLAIN = [f"config={cases.PLAIN}", *EXACT, "training.micro_batch_size=2", "training.max_epochs=2"]
CASES = {
    "full": FULL,
    "unused parameters": [*SEVEN, *BRANCHING],
    "contrastive": PAIRED,
    "contrastive in one piece": [*PAIRED, "training.micro_batch_size=21"],
    "two micro-batches": [*FULL, "training.micro_batch_size=11"],
    "logged values": [*SEVEN, "model={_target_:lab.logged.Telling,rare:false}"],
    "chosen size": [*FULL, "training.micro_batch_size=auto", "model.norm=false"],
    "hooks": [*SEVEN, "model={_target_:lab.parts.Hooked}"],
    "fp16": [*FULL, "training.precision=fp16"],
    "graphs": [*FULL, "training.cuda_graph=true"],
    "threads": [*FULL, "training.cpu_threads=2", "training.max_updates=2"],
    "sorted": [*SEVEN, "dataset._target_=lab.parts.WithLengths", "training.sort_by_length=true"],
    "stream": STREAM,
    "class weights": PLAIN,
    "rule": [*PLAIN, *cases.ALTERNATING],
    "gan": ["config=digits_gan", *EXACT, "training.micro_batch_size=10", "training.max_updates=6", "loggers=null"],
}
KINDS = ("sparse_clipped", "SparseAdam", "LBFGS", "spectral_norm", "buffers", "bfloat16", "complex", "convolution")


class ThreadRank:
    """A backend whose ranks are threads, so that many layouts cost little."""

    def __init__(self, rank, ranks, barrier, posted):
        self.world, self._barrier, self._posted = SimpleNamespace(dp_rank=rank, dp_size=ranks), barrier, posted
        self.elements_sent = 0

    def all_to_all(self, received, sizes, sent):
        self.elements_sent += len(sent)
        parts = [theirs.tensor_split(len(sizes))[self.world.dp_rank] for theirs in self._exchange(sent)]
        assert [len(part) for part in parts] == sizes
        received.copy_(torch.cat(parts))

    def all_gather(self, whole, part):
        whole.copy_(torch.cat(self._exchange(part)))

    def _exchange(self, tensor):
        self._posted[self.world.dp_rank] = tensor.clone()
        self._barrier.wait()
        everyone = list(self._posted)
        self._barrier.wait()
        return everyone


def pairwise(values):
    half = (len(values) + 1) // 2
    return values[0] if len(values) == 1 else pairwise(values[:half]) + pairwise(values[half:])


@pytest.mark.parametrize("leaves", [1, 2, 6, 7, 24, 61])
@pytest.mark.parametrize("ranks", [1, 2, 3, 5, 8])
def test_ranks_get_the_pairwise_sum_with_logarithmic_traffic(leaves, ranks):
    generator = torch.Generator().manual_seed(leaves)
    values = torch.randn(leaves, 400, generator=generator) * 10 ** torch.randn(leaves, 1, generator=generator)
    barrier, posted = threading.Barrier(ranks, timeout=60), [None] * ranks

    def sums_on(rank):
        order = FixedOrder(backend := ThreadRank(rank, ranks, barrier, posted), leaves, 1)
        total = OrderedSum(order, [values[0], values[0, :3], values[0, :3]])
        for present in (leaves, (leaves + 1) // 2):  # A full batch, and then a short one.
            for leaf in range(order.own.start, min(order.own.stop, present)):
                total.add([values[leaf], values[leaf, :3] if leaf == present - 1 else None, None])
            found, rare, unused = total.finish()
            assert torch.equal(found, pairwise(values * (torch.arange(leaves) < present)[:, None]))
            assert torch.equal(rare, values[present - 1, :3])
            assert unused is None
        return backend.elements_sent / 2 / 425

    with ThreadPoolExecutor(ranks) as pool:
        assert max(pool.map(sums_on, range(ranks))) <= max(1, 2 * math.log2(math.ceil(leaves / ranks)))


def on_one_process(folder, words):
    configs = [word.removeprefix("config=") for word in words if word.startswith("config=")]
    overrides = [word for word in words if not word.startswith("config=")]
    return runs.train(folder, *overrides, config=configs[0] if configs else runs.NOISY).save_dir


def text_jobs(folder):
    """A tiny GPT, and a mixture of two tasks."""
    words = [f"{name} number {number}" for number in range(30) for name in ("cat", "dog", "fish")]
    (folder / "input.txt").write_text("\n".join(words))
    write_csv(folder / "kinds.csv", [{"text": f"a {text}", "label": text[:3]} for text in words])
    write_csv(folder / "parity.csv", [{"text": f"the {text}", "label": int(text[-1]) % 2} for text in words])
    short = [*EXACT, "training.batch_size=12", "training.micro_batch_size=2", "training.max_updates=6", "loggers=null"]
    gpt = ["config=shakespeare", f"dataset.root={folder}", "generation.max_new_tokens=4"]
    gpt += [f"model.config.{word}" for word in ("n_layer=1", "n_embd=16", "n_positions=16", "resid_pdrop=0.1")]
    tasks = {
        name: {"_target_": "framework.data.Annotations", "train": f"{folder}/{name}.csv"}
        for name in ("kinds", "parity")
    }
    mixture = {"defaults": [{"model": "text_only"}, {"model/text_encoder": "bag_of_words"}]}
    mixture["dataset"] = {"_target_": "framework.data.Mixture", "datasets": tasks}
    (folder / "tasks.yaml").write_text(yaml.safe_dump(mixture))
    short.append(f"env.data_dir={folder}/data")
    return {"gpt": [*gpt, *short], "mixture": [f"config={folder}/tasks.yaml", *short]}


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fixed-order")
    jobs = CASES | {
        name: [f"config={write_config(name, folder)}", *EXACT, "training.micro_batch_size=1"] for name in KINDS
    }
    jobs |= text_jobs(folder)
    more = {"buckets": [*FULL, "backend=ddp", "backend.bucket_mb=1e-4"], "fsdp": [*FULL, "backend=fsdp"]}
    more |= {f"moved {name}": [*CASES[name], "fault=TERM:*:train:5"] for name in ("full", "stream")}
    return folder, jobs, run_jobs(folder, 3, jobs | more)


@pytest.mark.slow
@pytest.mark.xdist_group("fixed order")
@pytest.mark.parametrize("name", [*CASES, *KINDS, "gpt", "mixture"])
def test_three_ranks_have_the_bits_of_one_process(lab, tmp_path, name):
    folder, jobs, outcomes = lab
    assert_finished(outcomes[name])
    runs.assert_same_bits(folder / name, on_one_process(tmp_path / "one", jobs[name]))


@pytest.mark.slow
@pytest.mark.xdist_group("fixed order")
def test_a_run_keeps_its_bits_on_another_layout_and_fsdp_says_that_it_does_not(lab):
    folder = lab[0]
    for name in ("full", "stream"):
        runs.train(folder / f"moved {name}", *CASES[name], f"env.work_dir={folder}")
        runs.assert_same_bits(folder / f"moved {name}", folder / name)
    runs.assert_same_bits(folder / "buckets", folder / "full")
    assert "backend=fsdp adds gradients in an order of its own" in runs.log_of(folder / "fsdp")


@pytest.mark.slow
def test_a_rescued_run_goes_on_with_fewer_workers_to_the_same_bits(start, warm, tmp_path):
    words = [*SEVEN, *BRANCHING, "update_rule._target_=lab.rules.TwoSteps", "training.log_interval=4"]
    run = tmp_path / "run"
    killed = lab_command(start, run, *words, "launcher.nproc_per_node=4", program=[warm], fault="KILL:0:train:7")
    assert "has saved update 7." in killed.expect(1, deadline=120)
    lab_command(start, run, *words, "launcher.nproc_per_node=2", program=[warm]).expect(0)
    runs.assert_same_bits(run, on_one_process(tmp_path / "one", words))


@pytest.mark.slow
def test_an_elastic_run_loses_a_node_and_gains_one_and_keeps_its_bits(start, warm, tmp_path):
    words, run = [*FULL, "training.max_updates=40"], tmp_path / "run"
    words += ["callbacks.pace={_target_:lab.parts.Pace,seconds:0}"]
    elastic = [*words, "launcher=elastic", "launcher.min_nodes=2", "launcher.max_nodes=3"]

    def node():
        return lab_command(start, run, *elastic, program=[warm], env={"LAB_PACE": 0.3})

    nodes = [node() for _ in range(3)]
    await_update(run, 3, nodes[1], world_size=3)
    nodes.pop(0).kill()
    await_update(run, 0, nodes[0], since=time.time(), world_size=2)
    nodes.append(node())
    await_update(run, 0, nodes[0], since=time.time(), world_size=3)
    for running in nodes:
        running.expect(0)
    runs.assert_same_bits(run, on_one_process(tmp_path / "one", words))


@pytest.mark.slow
def test_ranks_leave_the_exchange_when_one_freezes_in_it(start, warm, tmp_path):
    words = [*SEVEN, "launcher.nproc_per_node=3", "distributed.heartbeat_timeout=3"]
    words += ["backend={_target_:lab.backends.FailsToGather}"]
    command = lab_command(start, tmp_path / "run", *words, program=[warm], fault="STOP:1:gather:5")
    assert "has saved update 4." in command.expect(1, deadline=120)
    command.assert_leaves_nothing()


@pytest.mark.parametrize("words", [FULL, [*SEVEN, *BRANCHING], PLAIN], ids=["full", "unused", "class weights"])
def test_the_fixed_order_moves_only_rounding(tmp_path, words):
    words = [*words, "optimizer={_target_:torch.optim.SGD,lr:0.1,weight_decay:0.1}"]
    ordered = on_one_process(tmp_path / "ordered", words)
    unordered = on_one_process(tmp_path / "unordered", [*words, "training.fixed_order=false"])
    assert 0 < runs.gap(ordered, unordered) < 1e-5
    runs.assert_same_history(ordered, unordered)


def test_a_contrastive_loss_has_the_gradients_of_the_whole_batch(tmp_path):
    words = [*PAIRED, "model.plain=true", "training.max_updates=4"]
    whole = on_one_process(tmp_path / "whole", [*words, "training.deterministic=auto", "training.micro_batch_size=21"])
    assert runs.gap(on_one_process(tmp_path / "ordered", words), whole) < 1e-5
    runs.assert_same_history(tmp_path / "ordered", whole)


def test_the_number_of_threads_is_recorded_and_kept_whatever_the_process_has(tmp_path):
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        runs.train(tmp_path / "run", *SEVEN, "training.max_updates=1")
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(before)
    assert yaml.safe_load((tmp_path / "run" / "config.yaml").read_text())["training"]["cpu_threads"] == 1
    assert "threads a worker: 1." in runs.log_of(tmp_path / "run")


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("training.sync_batchnorm=true", r"(?s)training\.sync_batchnorm=false.*training\.fixed_order=false"),
        ("training.micro_batch_size=null", r"(?s)training\.micro_batch_size.*training\.fixed_order=false"),
        ("model._target_=lab.parts.Unpooling", r"training\.deterministic.*max_unpooling.* has no deterministic kernel"),
    ],
)
def test_what_cannot_repeat_is_refused(tmp_path, word, message):
    with pytest.raises(framework.LockstepError, match=message) as refusal:
        runs.train(tmp_path / "run", *SEVEN, word)
    assert refusal.value.exit_code == 2


@pytest.mark.filterwarnings("always")
def test_under_auto_an_operation_with_no_deterministic_kernel_is_named(tmp_path):
    runs.train(tmp_path / "run", *SEVEN, "model._target_=lab.parts.Unpooling", "training.deterministic=auto")
    assert runs.log_of(tmp_path / "run").count("has no deterministic kernel") == 1
