"""The one way to write a file or a folder."""

import errno
import os
import pickle
import subprocess
import sys

import pytest
import torch

from framework.checkpoint.export import save_tensors
from framework.errors import DataError, Failure, WriteError
from framework.utils import partials
from framework.utils.commands import exit_code_of
from framework.utils.files import filling, replacing, write_text
from tests.support.disk import room_for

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
