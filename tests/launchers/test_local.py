"""Launch forms that need no cluster, and what signals do to them."""

import os
import shutil
import signal
import sys
import time
from ipaddress import ip_address

import psutil
import pytest

import framework
from framework.cli import lockstep
from framework.run_folder.lock import lock_owner
from framework.utils.files import RunFolder
from tests.support import runs
from tests.support.launches import assert_prepared_once, await_update, lab_command
from tests.support.processes import BIN, TRAIN, free_port, wait_until
from tests.support.server import tar_of

TWO = "launcher.nproc_per_node=2"
ENDLESS = ["training.max_updates=1000000", "training.num_workers=1", "training.evaluation_interval=1000000"]
ONE_TASK_STEP = {"SLURM_JOB_ID": 7, "SLURM_JOB_NAME": "my-shell", "SLURM_STEP_ID": 0, "SLURM_STEP_NUM_TASKS": 1}
ONE_TASK_STEP |= {"SLURM_PROCID": 0, "SLURM_LOCALID": 0, "SLURM_NODEID": 0, "SLURM_STEP_TASKS_PER_NODE": 1}


def test_a_shell_of_one_slurm_task_starts_four_workers(start, tmp_path):
    run = tmp_path / "run"
    command = lab_command(start, run, "launcher.nproc_per_node=4", env=ONE_TASK_STEP)
    output = command.expect(0)
    assert_prepared_once(run, world_size=4)
    assert output.count("Results are in") == 1
    assert "Warning" not in output
    assert sorted(path.name for path in (run / "logs").iterdir()) == [f"rank{rank}.log" for rank in range(4)]
    command.assert_leaves_nothing()


def test_torchrun_in_a_batch_script_gives_the_ranks(start, tmp_path):
    run = tmp_path / "run"
    torchrun = [BIN / "torchrun", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    batch = {"SLURM_JOB_ID": 7, "SLURM_PROCID": 0, "SLURM_NTASKS": 2}
    command = lab_command(
        start, run, TWO, "training.micro_batch_size=null", program=[*torchrun, "-m", "framework"], env=batch
    )
    output = command.expect(0)
    assert_prepared_once(run, world_size=2)
    assert output.count("Set training.micro_batch_size=7") == 1


def test_two_runs_with_one_seed_start_side_by_side_with_a_relative_path(start, warm, tmp_path, monkeypatch):
    (tmp_path / "files").mkdir()
    for number in range(20):
        (tmp_path / "files" / str(number)).write_text(str(number / 10))
    dataset = "dataset={_target_:lab.parts.Listing,root:files}"
    for command in [lab_command(start, tmp_path / name, TWO, dataset, program=[warm]) for name in ("first", "second")]:
        command.expect(0)
    assert runs.gap(tmp_path / "first", tmp_path / "second") == 0
    (tmp_path / "elsewhere" / "files").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "elsewhere")
    again = framework.train("../first/config.yaml", ["run_type=test"])
    assert again["test"] == pytest.approx(runs.result(tmp_path / "second")["test"])


@pytest.mark.slow
def test_four_jobs_on_one_empty_data_folder_download_once(start, warm, tmp_path, server):
    url, checksum = server.offer("numbers.tar.gz", tar_of({str(number): b"0.5" for number in range(30)}))
    server.pause = 3
    words = [
        "dataset._target_=lab.parts.Archive",
        f"dataset.url={url}",
        f"dataset.checksum={checksum}",
        "env.data_dir=data",
    ]
    for command in [lab_command(start, tmp_path / f"trial{number}", *words, program=[warm]) for number in range(4)]:
        command.expect(0)
    assert server.requests == ["/numbers.tar.gz"]
    assert {runs.result(tmp_path / f"trial{number}")["test"]["num_samples"] for number in range(4)} == {30}
    assert [runs.gap(tmp_path / "trial0", tmp_path / f"trial{number}") for number in (1, 2, 3)] == [0, 0, 0]


@pytest.mark.slow
def test_a_script_without_a_main_guard_runs_a_user_dir_project_with_spawned_loader_workers(start, tmp_path):
    short = ["training.max_updates=5", "dataset.val_size=0"]
    words = [*short, TWO, f"env.user_dir={runs.LAB}", "env.save_dir=run"]
    words += ["training.num_workers=1", "training.worker_start_method=spawn"]
    (tmp_path / "script.py").write_text(
        f"import framework\nprint('script runs')\nprint(framework.train('noisy', {words})['test']['num_samples'])\n"
    )
    output = start(sys.executable, "script.py").expect(0)
    assert output.count("script runs") == 1
    assert output.splitlines()[-1] == "81"
    runs.train(tmp_path / "plain", *short)
    assert runs.gap(tmp_path / "run", tmp_path / "plain") < 1e-6


@pytest.mark.slow
def test_one_run_through_signals_and_kills(start, warm, tmp_path, capsys):
    """Each start continues the last. While it runs, it listens on loopback only and keeps other jobs out."""
    run = tmp_path / "run"

    def started(**env):
        update = runs.status(run)["update"] if run.exists() else 0
        command = lab_command(start, run, TWO, *ENDLESS, program=[warm], env=env)
        await_update(run, update + 20, command)
        return command

    def assert_interrupted(command, number):
        assert f"Interrupted by {number.name}. Saved at update" in command.expect(128 + number).splitlines()[-1]
        assert runs.status(run)["state"] == "interrupted"
        assert runs.checkpoints(run)[-1] == f"update-{runs.status(run)['update']:08}"
        assert "Traceback" not in command.output
        command.assert_leaves_nothing()

    command = started()
    listening = [item.laddr.ip for p in command.members() for item in p.net_connections() if item.status == "LISTEN"]
    assert listening
    assert all(ip_address(address).is_loopback for address in listening)
    with pytest.raises(framework.ConfigError, match="in use by a running job"):
        runs.train(run, *ENDLESS)
    command.process.send_signal(signal.SIGTERM)
    assert_interrupted(command, signal.SIGTERM)

    command = started()
    measured = framework.train(run / "config.yaml", ["run_type=test"])
    assert (measured.save_dir.parent, runs.status(run)["state"]) == (run / "eval", "running")
    command.signal_all(signal.SIGUSR2)  # As SLURM does: launcher, workers and loader processes alike.
    assert_interrupted(command, signal.SIGUSR2)

    command = started()
    command.process.kill()
    command.assert_leaves_nothing(within=15)
    assert "its launcher was killed" in command.last_lines
    capsys.readouterr()
    assert lockstep.main(["status", str(run)]) == 0
    assert "state      failed" in capsys.readouterr().out


@pytest.mark.slow
def test_a_failed_rank_that_no_launcher_watches_ends_even_if_its_exit_hangs(start, warm, tmp_path):
    orphans = lab_command(start, tmp_path / "orphans", TWO, *ENDLESS, program=[warm], fault="linger:*:train:1")
    env = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    fault, run = "linger:*:train:1,raise:1:train:3", tmp_path / "ranks"
    ranks = [
        lab_command(start, run, program=[warm], fault=fault, env=env | {"RANK": rank, "LOCAL_RANK": rank})
        for rank in range(2)
    ]
    await_update(tmp_path / "orphans", 3, orphans)
    orphans.process.kill()
    orphans.assert_leaves_nothing(within=30)
    for rank in ranks:
        assert "the planted fault" in rank.expect(1, deadline=60)


def test_a_second_ctrl_c_stops_a_slow_save_at_once(start, warm, tmp_path):
    run = tmp_path / "run"
    command = lab_command(start, run, TWO, *ENDLESS, program=[warm], fault="sleep100:0:save")
    await_update(run, 3, command)
    os.killpg(command.process.pid, signal.SIGINT)
    wait_until(lambda: runs.events(run, "fault"), 30)
    os.killpg(command.process.pid, signal.SIGINT)
    assert "Stopped at once" in command.expect(130, deadline=10)
    command.assert_leaves_nothing()
    assert lockstep.main(["status", str(run)]) == 0


def test_a_killed_worker_is_named_with_its_signal(start, warm, tmp_path):
    run = tmp_path / "run"
    command = lab_command(start, run, TWO, *ENDLESS, program=[warm])
    await_update(run, 3, command)
    psutil.Process(next(event["pid"] for event in runs.events(run, "update") if event["rank"] == 1)).kill()
    command.expect(1, deadline=15)
    assert command.last_lines.splitlines()[-1].startswith("Error: rank 1 on ")
    assert "killed by SIGKILL" in command.last_lines
    assert runs.status(run)["failure"]["rank"] == 1
    command.assert_leaves_nothing()


def test_a_mistake_in_an_argument_starts_no_worker_and_makes_no_folder(start, tmp_path):
    output = start(TRAIN, f"config={runs.NOISY}", TWO, "optimizer.momentun=0.5").expect(2)
    assert output == (
        "Error: command line: optimizer.momentun: torch.optim.SGD has no such argument. Did you mean 'momentum'?\n"
    )
    assert not (tmp_path / "runs").exists()


def test_a_stop_signal_to_a_worker_that_has_not_begun_is_an_interruption(start, tmp_path):
    command = lab_command(start, tmp_path / "run", TWO)
    launcher = psutil.Process(command.process.pid)
    workers = wait_until(lambda: launcher.children()[1:], 60)
    workers[0].terminate()
    assert command.expect(143, deadline=30).splitlines()[-1] == "Interrupted by SIGTERM."
    command.assert_leaves_nothing()


def test_ctrl_z_pauses_every_worker_and_a_copy_of_the_run_starts_at_once(start, tmp_path):
    run = tmp_path / "run"
    # A shell's job: the kernel ignores Ctrl-Z in a process group that leads its own session.
    as_job = [sys.executable, "-c", "import subprocess, sys; exit(subprocess.call(sys.argv[1:], process_group=0))"]
    command = lab_command(start, run, TWO, *ENDLESS, "distributed.heartbeat_timeout=3", program=[*as_job, TRAIN])
    await_update(run, 5, command)
    (launcher,) = psutil.Process(command.process.pid).children()
    os.killpg(launcher.pid, signal.SIGTSTP)
    members = [launcher, *launcher.children(recursive=True)]
    wait_until(lambda: {member.status() for member in members} == {psutil.STATUS_STOPPED}, 10)
    shutil.copytree(run, tmp_path / "copy")
    assert (lock_owner(RunFolder(run)) is None, lock_owner(RunFolder(tmp_path / "copy")) is None) == (False, True)
    time.sleep(7)  # Past the heartbeat's timeout, and the watchdog's.
    reached = max(runs.samples_by_update(run))
    os.killpg(launcher.pid, signal.SIGCONT)
    await_update(run, reached + 5, command)

    os.killpg(launcher.pid, signal.SIGTSTP)
    wait_until(lambda: launcher.status() == psutil.STATUS_STOPPED, 10)
    launcher.kill()
    command.assert_leaves_nothing(within=20)


@pytest.mark.parametrize("workers", [1, 2])
def test_a_deleted_run_folder_is_named_in_one_line(start, warm, tmp_path, workers):
    run = tmp_path / "run"
    command = lab_command(start, run, f"launcher.nproc_per_node={workers}", *ENDLESS, program=[warm])
    await_update(run, 5, command)
    shutil.rmtree(run, ignore_errors=True)
    assert "Traceback" not in command.expect(1)
    assert "was removed or moved while the run trained" in command.last_lines
