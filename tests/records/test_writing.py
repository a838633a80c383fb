"""The one way to write a file or a folder."""

import errno
import json
import os
import pickle
import subprocess
import sys

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from framework.checkpoint.export import save_tensors
from framework.cli import lockstep
from framework.errors import DataError, Failure, WriteError
from framework.run_folder.history import History
from framework.training import TensorBoard
from framework.utils import partials
from framework.utils.commands import exit_code_of
from framework.utils.console import file_output, log, screen_output
from framework.utils.files import filling, replacing, write_text
from tests.support.disk import room_for
from tests.support.processes import BIN

WRITER = """
import sys, pathlib
from framework.utils.files import filling
with filling(pathlib.Path("out/model")) as partial:
    (partial / "half").touch()
    print(flush=True)
    sys.stdin.read()
"""


def save_with_torch(path):
    with replacing(path) as partial:
        torch.save(torch.zeros(2000), partial)


def blame_the_server(path):
    with filling(path) as partial:
        try:
            (partial / "rows").write_bytes(bytes(8000))
        except OSError:
            raise DataError("the server failed") from None


@pytest.mark.parametrize(
    "write",
    [
        lambda path: write_text(path, "x" * 8000),
        lambda path: save_tensors({"weight": torch.zeros(2000)}, path),
        save_with_torch,
        blame_the_server,
    ],
)
def test_a_full_disk_is_named_whatever_a_library_makes_of_it(write, tmp_path):
    with pytest.raises(WriteError, match=f"^{tmp_path}/out cannot be written: .* Make room") as caught, room_for(4096):
        write(tmp_path / "out")
    assert not os.listdir(tmp_path)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_a_full_disk_is_named_where_any_other_code_meets_it(capsys):
    def append():
        raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT), "notes.txt")

    assert exit_code_of(append) == 2
    assert "notes.txt cannot be written: Disk quota exceeded. Make room" in capsys.readouterr().err
    failure = Failure.of(RuntimeError("unable to write to </torch_1>: No space left on device (28)"), 0, 3)
    assert (failure.exit_code, failure.traceback) == (2, "")
    assert "</torch_1>: No space left on device (28). Make room" in failure.message


def test_only_a_failed_write_is_called_one(tmp_path):
    with pytest.raises(FileNotFoundError), replacing(tmp_path / "copy"):
        (tmp_path / "missing").read_bytes()
    write_text(long_name := tmp_path / ("é" * 127), "")
    with pytest.raises(WriteError, match="below cannot be written: File exists"):
        write_text(long_name / "below", "")


def test_a_killed_writers_remains_go_and_a_live_ones_stay(tmp_path):
    with subprocess.Popen([sys.executable, "-c", WRITER], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        write_text(tmp_path / "out/other", "")
        assert len(list(tmp_path.glob("out/.model.*.partial/half"))) == 1
        writer.kill()
    with filling(tmp_path / "out/model"):
        pass
    assert sorted(os.listdir("out")) == ["model", "other"]


def test_another_machines_remains_go_after_a_day(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("socket.gethostname", lambda: "another")
        patch.setattr("os.getpid", lambda: 2**29)
        old, fresh = (partials.partial_beside(tmp_path / name) for name in ("old", "fresh"))
    for path in (old, fresh, own := tmp_path / ".notes.partial"):
        path.touch()
    for path in (old, own):
        os.utime(path, (0, 0))
    write_text(tmp_path / "new", "")
    assert set(tmp_path.iterdir()) == {fresh, own, tmp_path / "new"}


def test_the_history_on_a_full_disk_ends_with_a_whole_line(tmp_path):
    history = History(path := tmp_path / "metrics.jsonl", 0)
    history.add(1, "train", {"loss": 1.0})
    with pytest.raises(WriteError, match=r"metrics\.jsonl cannot be written"), room_for(path.stat().st_size + 9):
        history.add(2, "train", {"loss": 0.5})
    assert json.loads(path.read_text())["update"] == 1


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
def test_tensorboard_on_a_full_disk_names_its_file_and_keeps_what_it_had(tmp_path):
    board = TensorBoard(tmp_path, 1)
    board.log(1, "train", {"loss": 1.0})
    with pytest.raises(WriteError, match=r"tensorboard/events.* cannot be written"), room_for(4096):
        board.log_texts(2, "val", [{"prompt": "x" * 9000, "text": "", "references": []}])
    board.close()
    assert [
        event.value for event in EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("loss/train")
    ] == [1]


def test_a_log_on_a_full_disk_prints_no_traceback(tmp_path, capsys):
    with screen_output(is_main_process=False), file_output(tmp_path / "rank0.log"), room_for(4096):
        log.info("x" * 9000)
    assert not capsys.readouterr().err


def test_a_new_project_on_a_full_disk_is_not_left_half_written(capsys):
    with room_for(200):
        assert lockstep.main(["new", "shapes"]) == 2
    assert "Make room" in capsys.readouterr().err
    assert not os.listdir()
    assert lockstep.main(["new", "shapes"]) == 0


def test_the_doctor_notices_a_full_disk(capsys):
    with room_for(0):
        assert lockstep.main(["doctor", "env.save_dir=run"]) == 2
    assert "run cannot be written" in capsys.readouterr().err


def test_output_that_is_sent_to_a_full_disk_is_named():
    buffered = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    with open("/dev/full", "w") as full:
        done = subprocess.run([BIN / "lockstep"], stdout=full, stderr=subprocess.PIPE, env=buffered, timeout=100)
    assert (done.returncode, done.stderr.count(b"\n"), b"Make room" in done.stderr) == (2, 1, True), done.stderr
