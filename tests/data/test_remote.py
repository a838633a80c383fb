"""Data behind URLs: which copy a URL has, when it is fetched again, and what is kept of a login. All on loopback."""

import base64
import functools
import http.server
import json
import os
import sys
import threading
import time
from pathlib import Path

import fsspec
import pytest

import framework
from framework.data.remote import servers
from tests.support.disk import room_for
from tests.support.multimodal import contents, prepared
from tests.support.processes import wait_until
from tests.support.tables import members, picture, write_tar

TEXTS = {"model_needs": {"text": {}, "label": {}}, "val_fraction": 0, "test_fraction": 0}
PHOTOS = {"model_needs": {"image": {"size": 12}}, "val_fraction": 0, "test_fraction": 0}
SECRET = "opensesame42"


class _Handler(http.server.SimpleHTTPRequestHandler):
    def answer(self):
        self.server.requests.append((self.command, self.path))
        if (own := self.server.answer(self)) is None:
            return super().do_HEAD() if self.command == "HEAD" else super().do_GET()
        if isinstance(own, str):
            self.send_response(302)
            self.send_header("Location", own)
            return self.end_headers()
        status, content = (own, b"") if isinstance(own, int) else (200, own)
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        if content.startswith(b"<html>"):
            self.send_header("Content-Type", "text/html")
        self.end_headers()
        return self.wfile.write(b"" if self.command == "HEAD" else content)

    do_GET = do_HEAD = answer

    def log_message(self, *_):
        pass


class _Server(http.server.ThreadingHTTPServer):
    request_queue_size = 64


@pytest.fixture
def web(tmp_path, monkeypatch):
    """Serves the folder `www`. Its `answer(request)` may give unversioned bytes, a status or a redirect instead."""
    monkeypatch.setattr(servers, "PAUSES", (0, 0, 0))
    with _Server(("127.0.0.1", 0), functools.partial(_Handler, directory=tmp_path / "www")) as server:
        server.answer, server.requests, server.url = lambda _: None, [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def bucket():
    system = fsspec.filesystem("memory")
    yield lambda key, content: system.pipe(f"/store/{key}", content)
    system.rm("/store", recursive=True)


def lines(word, count=2):
    return "".join(json.dumps({"text": f"{word} {n}", "label": "ab"[n % 2]}) + "\n" for n in range(count)).encode()


def publish(name, content):
    """A minute later than what was there, since HTTP's dates have whole seconds."""
    (path := Path("www", name)).parent.mkdir(parents=True, exist_ok=True)
    date = path.stat().st_mtime + 60 if path.exists() else time.time()
    path.write_bytes(content)
    os.utime(path, (date, date))


def words(kind, **arguments):
    builder = prepared(kind, **TEXTS | arguments)
    return {split: sorted({item["text"].split()[0] for item in own}) for split, own in contents(builder).items()}


def photos(root):
    return [item["id"] for item in contents(prepared(framework.data.ImageFolder, root=root, **PHOTOS))["train"]]


both_readers = pytest.mark.parametrize("kind", [framework.data.Annotations, framework.data.Shards])


@both_readers
def test_urls_that_differ_in_their_query_are_different_files(web, kind):
    web.answer = lambda request: lines(request.path.rpartition("=")[2])
    splits = {split: f"{web.url}/export.jsonl?split={split}" for split in ("train", "val", "test")}
    assert words(kind, **splits) == {split: [split] for split in splits}


@both_readers
def test_each_user_has_a_copy_of_their_own(web, kind):
    web.answer = lambda request: lines(base64.b64decode(request.headers["Authorization"][6:]).decode()[:3])
    train, val = (web.url.replace("://", f"://{name}:{SECRET}@") + "/mine.jsonl" for name in ("ann", "bob"))
    assert words(kind, train=train, val=val) == {"train": ["ann"], "val": ["bob"]}


@both_readers
@pytest.mark.parametrize("query", ["X-Amz-Date={0}&X-Amz-Signature={1}{0}", "se={0}&sp=r&sig={1}{0}"])
def test_a_renewed_signature_names_the_same_copy_and_no_secret_is_kept(web, kind, query):
    publish("rows.jsonl", lines("row"))
    for day in (1, 2):
        web.requests.clear()
        url = web.url.replace("://", f"://me:{SECRET}{day}@") + "/rows.jsonl?" + query.format(day, SECRET)
        assert words(kind, train=url) == {"train": ["row"]}
    assert {method for method, _ in web.requests} == {"HEAD"}
    for path in Path("cache").rglob("*"):
        assert SECRET not in path.name
        assert path.is_dir() or SECRET.encode() not in path.read_bytes()


@both_readers
def test_an_edit_of_equal_size_is_seen_on_a_server_that_gives_no_version(web, kind):
    for word in ("old", "new"):
        web.answer = lambda _, word=word: lines(word)
        assert words(kind, train=f"{web.url}/rows.jsonl") == {"train": [word]}
    before = {path: path.stat().st_mtime_ns for path in Path("cache").rglob("*.arrow")}
    words(kind, train=f"{web.url}/rows.jsonl")
    assert before == {path: path.stat().st_mtime_ns for path in Path("cache").rglob("*.arrow")}


@pytest.mark.parametrize("name", ["rows", "rows/", "rows/*.jsonl", "r*", "**/part*"])
def test_a_web_folder_or_pattern_follows_the_server(web, name):
    def text():
        builder = prepared(framework.data.Text, root=web.url, train=name, val_fraction=0)
        return "".join(builder.info()["characters"])

    publish("rows/part 1.jsonl", lines("abc"))
    publish("rows/part 2.jsonl", lines("def"))
    assert (text(), words(framework.data.Shards, root=web.url, train=name)) == (" 01abcdef", {"train": ["abc", "def"]})
    publish("rows/part 1.jsonl", lines("xyz"))
    Path("www/rows/part 2.jsonl").unlink()
    assert (text(), words(framework.data.Shards, root=web.url, train=name)) == (" 01xyz", {"train": ["xyz"]})


def test_a_listed_folder_that_fails_is_named(web):
    for number, name in enumerate(["cat", "dog", "owl"]):
        publish(f"photos/{name}/0.png", picture(number))
    web.answer = lambda request: 404 if request.path.endswith("/dog/") else None
    with pytest.raises(framework.DataError, match="photos/dog/ does not exist"):
        photos(f"{web.url}/photos")


def test_an_index_page_has_links_that_are_no_files(web):
    publish("texts/a&b.txt", b"abc")
    publish("secret.txt", b"xyz")
    links = ["?C=N;O=D", "/", "../secret.txt", "#top", "mailto:me", "./", "/texts/a&amp;b.txt", ".hidden"]
    page = ("<html>" + "".join(f'<a href="{link}">link</a>' for link in links)).encode()
    web.answer = lambda request: page if request.path.partition("?")[0] == "/texts/" else None
    assert prepared(framework.data.Text, train=f"{web.url}/texts/").info()["characters"] == ["a", "b", "c"]


def test_a_login_and_a_signature_reach_the_files_below_the_root(web):
    publish("shop/rows.jsonl", b'{"image": "0.png"}\n')
    publish("shop/0.png", picture(0))
    write_tar("www/shop/train.tar", members(range(3)))
    web.answer = lambda request: None if request.headers["Authorization"] and request.path.endswith("?sig=1") else 403
    root = web.url.replace("://", f"://me:{SECRET}@") + "/shop?sig=1"
    assert len(contents(prepared(root=root, train="rows.jsonl", **PHOTOS))["train"]) == 1
    assert len(contents(prepared(framework.data.Shards, root=root, train="train.tar", **PHOTOS))["train"]) == 3


@both_readers
def test_files_that_only_a_token_tells_apart_are_refused(web, kind):
    web.answer = lambda request: lines(request.path.rpartition("=")[2])
    with pytest.raises(framework.DataError, match="differ only in a password, token or signature"):
        words(kind, train=f"{web.url}/get.jsonl?token=first", val=f"{web.url}/get.jsonl?token=second")


@pytest.mark.parametrize("on_web", [True, False])
def test_a_changed_image_that_a_remote_table_names_is_fetched_again(web, bucket, on_web):
    def red():
        builder = prepared(train=f"{web.url if on_web else 'memory://store'}/rows.jsonl", **PHOTOS)
        return builder.load("train").file("image", 0).read_bytes()

    for put in (publish, bucket):
        put("rows.jsonl", b'{"image": "a.png"}\n{"image": "b.png"}\n')
        put("a.png", picture(0))
        put("b.png", picture(1))
    assert red() == picture(0)
    (publish if on_web else bucket)("a.png", picture(2))
    assert red() == picture(2)


def test_a_remote_image_that_was_mended_is_checked_again(web):
    publish("rows.jsonl", b'{"image": "a.png"}\n')
    for _ in range(2):
        publish("a.png", b"damaged")
        with pytest.raises(framework.DataError, match=r"a\.png: its format is unknown"):
            prepared(train=f"{web.url}/rows.jsonl", **PHOTOS)
        publish("a.png", picture(0))
        prepared(train=f"{web.url}/rows.jsonl", **PHOTOS)


def test_shards_that_differ_in_their_query_are_compared_with_each_other(web):
    web.answer = lambda _: lines("row", 200)
    train, val = (f"{web.url}/export.jsonl?split={split}" for split in ("train", "val"))
    assert not prepared(framework.data.Shards, train=train, val=train, **TEXTS).split_shares()["val"]
    with pytest.raises(framework.ConfigError, match="100% of the val split"):
        prepared(framework.data.Shards, train=train, val=val, **TEXTS).split_shares()


def test_markers_and_hidden_files_in_a_bucket_are_no_data(bucket):
    for key in ("train/a.jsonl", "train/.ipynb_checkpoints/a.jsonl", "train/@eaDir/a.jsonl"):
        bucket(key, lines("litter" if key.count("/") > 1 else "row"))
    for name in ("train", "train/**/*.jsonl", "tr*"):
        assert words(framework.data.Shards, root="memory://store", train=name) == {"train": ["row"]}


@both_readers
def test_a_full_disk_is_not_blamed_on_the_server(web, kind):
    publish("rows.jsonl", lines("row", 5000))
    with pytest.raises(framework.DataError, match=r"\Acache/\S+ cannot be written.*Make room"), room_for(2**16):
        words(kind, train=f"{web.url}/rows.jsonl")
    assert not list(Path("cache").rglob("*partial*"))


def test_a_full_disk_is_named_when_text_is_tokenized_or_a_file_downloaded(server):
    Path("book.txt").write_text("abc " * 20_000)
    with pytest.raises(framework.DataError, match=r"cannot be written.*Make room"), room_for(2**16):
        prepared(framework.data.Text, train="book.txt")
    url, checksum = server.offer("data.bin", bytes(2**17))
    with pytest.raises(framework.DataError, match=r"cannot be written.*Make room"), room_for(2**16):
        framework.download(url, "data", checksum)


@pytest.mark.slow
def test_repeating_a_killed_download_clears_away_its_remains(server, start):
    url, _ = server.offer("rows.jsonl", lines("row"))
    server.pause = 5
    command = start(sys.executable, "-c", f"from framework.data.remote.copies import fetch; fetch('cache', {url!r})")
    wait_until(lambda: list(Path("cache").rglob("*.partial")), 60)
    command.process.kill()
    command.expect(-9)
    server.pause = 0
    assert words(framework.data.Annotations, train=url) == {"train": ["row"]}
    assert not list(Path("cache").rglob("*.partial"))


def test_two_downloads_of_one_name_do_not_share_a_file(server):
    (train, first), (test, second) = (server.offer(f"get.csv?split={own}", own.encode()) for own in ("train", "test"))
    file = framework.download(train, "data", first)
    with pytest.raises(framework.DataError, match="a folder of its own"):
        framework.download(test, "data", second)
    assert (file.read_text(), framework.download(test, "data/test", second).read_text()) == ("train", "test")


@both_readers
def test_a_link_that_redirects_follows_its_new_target(web, kind):
    web.answer = lambda request: f"/{word}.jsonl" if request.path == "/latest.jsonl" else None
    for word in ("old", "new"):  # Of one size and one date, as the files of a release are.
        publish(f"{word}.jsonl", lines(word))
        os.utime(f"www/{word}.jsonl", (1e9, 1e9))
        assert words(kind, train=f"{web.url}/latest.jsonl") == {"train": [word]}


def test_a_url_without_an_ending_is_read(web):
    web.answer = lambda _: b"text,label\nrow 1,a\nrow 2,b\n"
    assert words(framework.data.Annotations, train=f"{web.url}/d/42/export?format=csv") == {"train": ["row"]}


def test_a_file_and_a_folder_of_one_name_on_the_web_have_a_copy_each(web):
    web.answer = lambda request: lines(request.path.rpartition("/")[2])
    url = f"{web.url}/rows.jsonl"
    assert words(framework.data.Annotations, train=url) == {"train": ["rows.jsonl"]}
    assert words(framework.data.Annotations, train=f"{url}/v2.jsonl") == {"train": ["v2.jsonl"]}
    assert words(framework.data.Annotations, train=url) == {"train": ["rows.jsonl"]}
    with pytest.raises(framework.DataError, match="is a file, and also the folder of another"):
        prepared(framework.data.Text, train=url, val=f"{url}/v2.jsonl")


def test_a_changed_image_of_a_remote_conversation_is_fetched_again(web):
    publish("rows.jsonl", b'{"image": "a.png", "prompt": "What?", "completion": "Red."}\n')
    for number in (0, 1):
        publish("a.png", picture(number))
        needs = {"image": {"size": 12}, "tokens": {"image_tokens": 2}}
        prepared(framework.data.Chat, train=f"{web.url}/rows.jsonl", **PHOTOS | {"model_needs": needs})
        assert [path.read_bytes() for path in Path("cache").rglob("a.png")] == [picture(number)]
