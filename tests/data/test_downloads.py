import hashlib
import io
import sys
import zipfile

import pytest

import framework
from framework.data.remote import downloads
from framework.errors import DataError
from tests.support.generated import fashion_files
from tests.support.processes import free_port, wait_until
from tests.support.server import tar_of

FILES = {f"part/{number}": bytes(range(256)) * number for number in range(40)}


@pytest.fixture(autouse=True)
def _retry_without_waiting(monkeypatch):
    monkeypatch.setattr("pooch.core.time", type("NoSleep", (), {"sleep": staticmethod(lambda _: None)}))


def unpacked(folder):
    return {f"part/{path.name}": path.read_bytes() for path in (folder / "part").iterdir()}


def test_an_archive_is_fetched_and_unpacked_once(server, tmp_path):
    url, checksum = server.offer("data.tar.gz", tar_of(FILES))
    for _ in range(2):
        assert unpacked(framework.download(url, tmp_path, checksum, extract=True)) == FILES
    assert len(server.requests) == 1


def test_a_download_that_stops_half_way_is_retried_and_never_kept(server, tmp_path):
    url, checksum = server.offer("data.bin", b"x" * 50_000)
    server.cut_short = 4
    with pytest.raises(DataError, match="could not download"):
        framework.download(url, tmp_path, checksum)
    assert not (tmp_path / "data.bin").exists()
    assert framework.download(url, tmp_path, checksum).stat().st_size == 50_000
    assert len(server.requests) == 5


def test_a_short_file_is_fetched_again_even_beside_its_marker(server, tmp_path):
    url, checksum = server.offer("data.bin", b"x" * 100)
    framework.download(url, tmp_path, checksum).write_bytes(b"x" * 50)
    assert framework.download(url, tmp_path, checksum).read_bytes() == b"x" * 100


@pytest.mark.parametrize("moment", ["downloading", "unpacking"])
def test_a_killed_process_leaves_nothing_that_passes_for_data(server, start, tmp_path, moment):
    url, checksum = server.offer("data.tar.gz", tar_of(FILES))
    server.pause = 2 if moment == "downloading" else 0
    script = (
        "import os, sys, framework\n"
        'sys.addaudithook(lambda _, args: str(args[:1]).endswith("part/20\',)") and os.kill(os.getpid(), 9))\n'
        f"framework.download({url!r}, 'data', {checksum!r}, extract=True)"
    )
    command = start(sys.executable, "-c", script)
    if moment == "downloading":
        wait_until(lambda: server.requests, 30)
        command.process.kill()
    command.expect(-9)
    assert list((tmp_path / "data").glob("*.partial"))
    server.pause = 0
    assert unpacked(framework.download(url, tmp_path / "data", checksum, extract=True)) == FILES
    assert not list((tmp_path / "data").glob("*.partial"))


def test_offline_the_error_says_which_file_to_put_where_and_that_works(tmp_path):
    url, checksum = f"http://127.0.0.1:{free_port()}/data.bin", f"md5:{hashlib.md5(b'content').hexdigest()}"
    with pytest.raises(DataError) as caught:
        framework.download(url, tmp_path, checksum)
    assert url in str(caught.value)
    assert str(caught.value).endswith(f"put it at {tmp_path / 'data.bin'}")
    (tmp_path / "data.bin").write_bytes(b"content")
    assert framework.download(url, tmp_path, checksum).read_bytes() == b"content"


def test_a_wrong_checksum_is_refused(server, tmp_path):
    url, _ = server.offer("data.bin", b"altered")
    with pytest.raises(DataError, match="does not match its checksum"):
        framework.download(url, tmp_path, "sha256:" + "0" * 64)
    assert len(server.requests) == downloads.RETRIES + 1


def test_no_archive_writes_outside_its_folder(server, tmp_path):
    url, checksum = server.offer("bad.tar.gz", tar_of({"../../escaped": b"x"}))
    with pytest.raises(DataError, match="cannot be unpacked safely"):
        framework.download(url, tmp_path / "data", checksum, extract=True)
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        archive.writestr("../../escaped", b"x")
    url, checksum = server.offer("odd.zip", content.getvalue())
    framework.download(url, tmp_path / "data", checksum, extract=True)
    assert list(tmp_path.rglob("escaped")) == [tmp_path / "data" / "odd" / "escaped"]


def test_a_folder_of_the_users_is_not_replaced_by_an_archive(server, tmp_path):
    (tmp_path / "data").mkdir()
    url, checksum = server.offer("data.tar.gz", tar_of(FILES))
    with pytest.raises(DataError, match="in the way"):
        framework.download(url, tmp_path, checksum, extract=True)


def test_fashion_mnist_downloads_its_four_files_and_learns(server, tmp_path):
    checksums = {name: server.offer(name, content)[1] for name, content in fashion_files().items()}
    overrides = {
        "dataset.url": server.url,
        "dataset.checksums": checksums,
        "env.data_dir": tmp_path,
        "dataset.shift": 0,
    }
    overrides |= {
        "training.max_updates": 25,
        "scheduler.warmup_updates": 2,
        "model.channels": [8, 8],
        "training.batch_size": 64,
    }
    measured = framework.train("fashion_mnist", overrides)
    assert sorted(server.requests) == sorted(f"/{name}" for name in checksums)
    assert (measured["val"]["num_samples"], measured["test"]["num_samples"]) == (15, 50)
    assert measured["test"]["accuracy"] > 0.5
