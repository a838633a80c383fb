import subprocess

import pytest

from tests.support import runs
from tests.support.launches import await_update, lab_command

pytestmark = pytest.mark.cluster

WIDE = ["model={_target_:lab.parts.Net,ballast:250000}", "launcher.nproc_per_node=2", "training.checkpoint_interval=10"]


@pytest.fixture
def small_disk(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()

    def mount(size):
        subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", disk], check=True)
        return disk

    yield mount
    subprocess.run(["umount", "--lazy", disk], check=True)


def test_a_tiny_temporary_folder_does_not_stop_a_save(start, tmp_path, small_disk):
    lab_command(start, tmp_path / "run", *WIDE, env={"TMPDIR": small_disk("200k")}).expect(0)
    assert sum(path.stat().st_size for path in (tmp_path / "run" / "checkpoints" / "update-00000050").iterdir()) > 1e6


@pytest.mark.parametrize("backend", ["ddp", "fsdp"])
def test_a_full_disk_fails_every_rank_and_keeps_the_last_checkpoint(start, tmp_path, small_disk, backend):
    run = small_disk("1800k") / "run"
    command = lab_command(
        start, run, *WIDE, f"backend={backend}", env={"LAB_EVENTS": runs.events_folder(tmp_path / "run")}
    )
    await_update(tmp_path / "run", 15, command)
    command.expect(1, deadline=30)
    command.assert_leaves_nothing()
    assert "No space left on device" in command.last_lines
    assert "The last good one is intact" in command.last_lines
    assert runs.checkpoints(run) == ["update-00000010"]
    assert "No space left" in runs.status(run)["error"]
    subprocess.run(["mount", "-o", "remount,size=20m", run.parent], check=True)
    runs.train(run, WIDE[0])
    assert [event["update"] for event in runs.events(run, "start")] == [10]
