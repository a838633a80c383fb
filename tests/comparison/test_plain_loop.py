"""Lockstep beside a plain loop: alone, and crossed with an average, a resume, loader workers, DDP and FSDP."""

import pytest

import framework
from tests.comparison.cases import AVERAGED, CASES, STOP, assert_agrees, kinds, write_config
from tests.support import runs
from tests.support.ranks import assert_finished, run_jobs

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated", "ignore:Sparse invariant checks")

LAYOUTS = {
    "ddp": ["backend=ddp", "training.sync_batchnorm=true", "training.num_workers=1"],
    "fsdp": ["backend=fsdp", "training.sync_batchnorm=true", "backend.shard_modules=[Linear]", *AVERAGED],
}
REFUSED = {
    ("max_norm", "ddp"): "Use one worker",
    ("max_norm", "fsdp"): "Use one worker",
    **{(name, "fsdp"): "use backend=ddp" for name in ("LBFGS", "Adafactor", "Rprop")},
}
# On two ranks only. These compute in bfloat16, where a sum of two halves rounds otherwise than the whole.
TOLERANCES = {"bfloat16": 0.02, "frozen_bfloat16": 1e-3, "Muon": 0.05}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    kinds.write_files(folder := tmp_path_factory.mktemp("kinds"))
    return folder


@pytest.mark.parametrize("name", CASES)
def test_one_process(name, folder, tmp_path):
    config = write_config(name, folder)
    runs.train(tmp_path / "whole", config=config)
    assert_agrees(name, folder, tmp_path / "whole", averaged=False)
    workers = ["training.num_workers=2"] * (name in kinds.DATASETS)
    with pytest.raises(framework.Interrupted):
        runs.train(tmp_path / "parts", *AVERAGED, *workers, config=config, fault=STOP)
    runs.train(tmp_path / "parts", *AVERAGED, *workers, config=config)
    assert_agrees(name, folder, tmp_path / "parts", averaged=True)


@pytest.fixture(scope="module")
def on_two_ranks(folder, request):
    jobs = {}
    chosen = [item.callspec.params for item in request.session.items if item.originalname == "test_two_ranks"]
    for name in dict.fromkeys(params["name"] for params in chosen):
        for layout, words in LAYOUTS.items():
            words = [f"config={write_config(name, folder)}", *words]
            jobs |= {f"{name}-{layout}#stopped": [*words, f"fault={STOP}"], f"{name}-{layout}": words}
    return run_jobs(folder, 2, jobs, deadline=900)


@pytest.mark.slow
@pytest.mark.timeout(1000)
@pytest.mark.xdist_group("comparison")
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", CASES)
def test_two_ranks(name, layout, folder, on_two_ranks):
    stopped, resumed = (on_two_ranks[f"{name}-{layout}{part}"] for part in ("#stopped", ""))
    if remedy := REFUSED.get((name, layout)):
        assert [(outcome["code"], remedy in outcome["error"]) for outcome in stopped] == [(2, True)] * 2
        assert not (folder / f"{name}-{layout}" / "metrics.jsonl").exists()
        return
    assert [outcome["code"] for outcome in stopped] == [143, 143], stopped
    assert_finished(resumed)
    assert_agrees(name, folder, folder / f"{name}-{layout}", layout == "fsdp", TOLERANCES.get(name, 1e-5))
