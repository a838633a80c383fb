"""What a GPU would refuse or wait for, shown on a device that torch takes for one."""

import json
import sys

import pytest

from tests.support.processes import ROOT, Command

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("second device"), pytest.mark.timeout(1600)]


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("second")
    env = {"PYTHONPATH": ROOT, "OMP_NUM_THREADS": 1, "LOCKSTEP_DATA_DIR": folder / "data"}
    command = Command([sys.executable, "-m", "tests.devices.suite"], folder, env)
    try:
        command.expect(0, 1500)
    finally:
        command.kill()
    return json.loads((folder / "outcomes.json").read_text())


def test_every_shipped_part_trains_resumes_and_predicts_with_no_wait(outcomes):
    jobs = outcomes["jobs"]
    assert {name: found["error"] for name, found in jobs.items() if "error" in found} == {}
    # DPO's cache reads each update's new values for the other ranks, and picks the replies that it must compute.
    jobs["cached dpo"]["waits"] = [wait for wait in jobs["cached dpo"]["waits"] if "preferences/objective" not in wait]
    jobs["detection"]["waits"] = []  # A detector's loss matches boxes on the host.
    jobs["ctc"]["waits"] = []  # Its loss is taken on the host, and SpecAugment's masks come from there.
    # Whisper's decoder looks whether its positions are those of packed texts.
    jobs["whisper"]["waits"] = [wait for wait in jobs["whisper"]["waits"] if "masking_utils" not in wait]
    # Generating waits, here in transformers' own loop. The rest of GRPO's update must not.
    generating = ("generation/", "transformers/", "language/models/base.py")
    jobs["grpo"]["waits"] = [wait for wait in jobs["grpo"]["waits"] if not any(own in wait for own in generating)]
    assert {name: found["waits"] for name, found in jobs.items() if found["waits"]} == {}
    assert {name: found["resumed"] for name, found in jobs.items() if found["resumed"]} == {}
    assert len(jobs) > 25


def test_it_agrees_with_the_cpu(outcomes):
    for name, found in outcomes["jobs"].items():
        there, here = found["losses"]
        assert there == pytest.approx(here, rel=0.05 if name == "bf16" else 1e-3), name


def test_faults_that_are_planted_again_are_found(outcomes):
    planted = outcomes["planted"]
    assert any("masking_utils" in wait for wait in planted["text_only"]["waits"])
    for name in ("callback state", "count on the host"):
        assert "same device" in planted[name]["error"]


def test_an_evaluation_waits_once_a_batch(outcomes):
    assert len(outcomes["evaluation_waits"]["waits"]) == 6


def test_a_horovod_without_cuda_gets_tensors_on_the_host(outcomes):
    assert outcomes["horovod_without_cuda"] == {"values": [4, 4, 4]}
