"""Under horovodrun, and `launcher=horovod`."""

import signal
import time

import pytest

from tests.support import runs
from tests.support.isolation import HOSTS
from tests.support.launches import assert_prepared_once, await_update, lab_command
from tests.support.processes import BIN, TRAIN

pytestmark = pytest.mark.engine

PACE = ["callbacks.pace._target_=lab.parts.Pace", "callbacks.pace.seconds=0"]


def test_horovodrun_with_hosts_of_unequal_size(isolated, start, tmp_path, one_process):
    program = [*isolated, BIN / "horovodrun", "-np", 3, "-H", f"{HOSTS[0]}:1,{HOSTS[1]}:2", TRAIN]
    command = lab_command(start, run := tmp_path / "run", "backend=horovod", program=program)
    assert "Workers: 3, nodes: 1, backend: horovod" in command.expect(0)
    command.assert_leaves_nothing()
    assert_prepared_once(run, 3)
    assert runs.gap(run, one_process) <= 1e-5


def test_the_launcher_takes_in_a_new_host_and_saves_at_a_signal(isolated, start, tmp_path, one_process):
    script, run = tmp_path / "find hosts", tmp_path / "run"
    script.write_text(f"#!/bin/sh\ncat '{tmp_path}/hosts'\n")
    script.chmod(0o755)
    (tmp_path / "hosts").write_text(f"{HOSTS[0]}:1\n")
    elastic = ["launcher=horovod", f"launcher.discovery_script='{script}'", "launcher.min_workers=1"]
    words = [*elastic, "launcher.arguments=['--network-interfaces=lo']"]
    command = lab_command(
        start, run, *words, *PACE, "backend=horovod", program=[*isolated, TRAIN], env={"LAB_PACE": 0.3}
    )
    await_update(run, 2, command, world_size=1)
    (tmp_path / "hosts").write_text(f"{HOSTS[0]}:1\n{HOSTS[1]}:1\n")
    await_update(run, 1, command, since=time.time(), world_size=2)
    command.process.send_signal(signal.SIGUSR2)
    assert "Saved at update" in command.expect(128 + signal.SIGUSR2)
    command.assert_leaves_nothing()
    assert runs.status(run)["state"] == "interrupted"
    runs.train(run, *PACE)
    assert runs.gap(run, one_process) <= 1e-5


def test_the_launcher_shows_why_horovodrun_did_not_start(isolated, start, tmp_path):
    words = ["launcher=horovod", "launcher.workers=3", "launcher.hosts={localhost:2}"]
    output = lab_command(start, tmp_path / "run", *words, program=[*isolated, TRAIN]).expect(1)
    assert "horovodrun ended before any worker had a result" in output
    assert "Requested more processes (3) than there are available slots (2)" in output
