"""Plain PyTorch and update rules on three ranks, behind one launch."""

import pytest
from torch import nn

from tests.step import cases, scripts
from tests.step.cases import PLAIN
from tests.step.test_plain_pytorch import WEIGHTED
from tests.support import runs
from tests.support.ranks import assert_finished, run_jobs
from tests.support.runs import gap

pytestmark = [pytest.mark.ranks, pytest.mark.slow]

BACKENDS = {
    "ddp": ["backend=ddp"],
    "buckets": ["backend=ddp", "backend.bucket_mb=1e-4"],
    "fsdp": ["backend=fsdp"],
    "fsdp-units": ["backend=fsdp", "backend.shard_modules=[Linear]"],
}
CASES = {
    "weighted": [f"config={PLAIN}"],
    "mse": [f"config={PLAIN}", *cases.MSE],
    "own-loss": [f"config={PLAIN}", *cases.OWN_LOSS],
    "alternating": [f"config={PLAIN}", *cases.ALTERNATING],
    "calibrated": [f"config={PLAIN}", *cases.CALIBRATED],
    "gan": ["config=digits_gan", *cases.GAN],
    "distillation": ["config=digits_distillation", *cases.DISTILLATION],
}
SCRIPTS = {
    "weighted": lambda: scripts.fit(WEIGHTED)[0],
    "mse": lambda: scripts.fit(nn.MSELoss(), "values")[0],
    "own-loss": lambda: scripts.fit(nn.CrossEntropyLoss(ignore_index=99))[0],
    "gan": lambda: scripts.shipped_gan(24),
    "distillation": lambda: scripts.distil(24),
}
FLAWS = {"phase": "called backward('odd'", "skips": "returned", "discards": "called backward('default'"}


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    jobs = {f"{case}-{backend}": [*CASES[case], *BACKENDS[backend]] for case in CASES for backend in BACKENDS}
    sharded = [*CASES["alternating"], *BACKENDS["fsdp-units"]]
    jobs |= {f"{name}#stop": [*sharded, "fault=TERM:*:train:7"] for name in ("resumed", "moved")} | {"resumed": sharded}
    jobs["calibrated-fsdp#val"] = [*jobs["calibrated-fsdp"], "run_type=val"]
    jobs |= {flaw: [f"config={PLAIN}", f"update_rule={{_target_:lab.rules.Flawed,flaw:{flaw}}}"] for flaw in FLAWS}
    jobs["first"] = [f"config={PLAIN}", "dataset.train={_target_:lab.plain.Downloads,part:train}"]
    folder = tmp_path_factory.mktemp("rules")
    return folder, run_jobs(folder, 3, jobs)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("case", CASES)
def test_three_ranks_equal_a_plain_loop_and_one_process(lab, tmp_path, case, backend):
    folder, outcomes = lab
    run = folder / f"{case}-{backend}"
    assert_finished(outcomes[run.name])
    assert not any(rank["left"] for rank in outcomes[run.name])
    runs.train(tmp_path / "one", *CASES[case][1:], config=CASES[case][0].removeprefix("config="))
    assert gap(run, tmp_path / "one") < 1e-5
    assert runs.history(run) == [pytest.approx(row, abs=1e-4) for row in runs.history(tmp_path / "one")]
    if case in SCRIPTS:
        assert gap(run, SCRIPTS[case]()) < 1e-5


def test_sharded_optimizers_resume_to_the_bit_and_on_one_process(lab):
    folder, outcomes = lab
    assert [rank["code"] for rank in outcomes["resumed#stop"]] == [143] * 3
    assert gap(folder / "resumed", folder / "alternating-fsdp-units") == 0
    runs.train(folder / "moved", *cases.ALTERNATING, f"env.work_dir={folder}", config=PLAIN)
    assert gap(folder / "moved", folder / "resumed") < 1e-5


def test_a_sharded_rule_is_evaluated_with_what_it_learned(lab):
    trained, again = (lab[1][f"calibrated-fsdp{job}"][0]["result"]["val"] for job in ("", "#val"))
    assert again == pytest.approx(trained)


@pytest.mark.parametrize("flaw", FLAWS)
def test_a_rule_that_makes_other_calls_on_one_rank_names_it(lab, flaw):
    for rank in lab[1][flaw]:
        assert (rank["code"], rank["left"]) == (1, {})
        assert rank["error"].startswith("rank 1 on ")
        assert f"failed at update 3: its update rule {FLAWS[flaw]}" in rank["error"]
        assert "where that of rank 0 called" in rank["error"]


def test_rank_zero_builds_a_dataset_first(lab):
    assert_finished(lab[1]["first"])
    assert (lab[0] / "downloads" / "train").read_text() == "0"
