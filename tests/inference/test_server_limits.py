"""The limits of `lockstep serve`. The server is a thread of this process, on loopback."""

import json
import socket
import threading
import time
from contextlib import ExitStack, chdir
from pathlib import Path
from types import SimpleNamespace

import pytest
import requests

import framework
from framework.inference.server import connections, limits
from framework.inference.server.app import create_app
from framework.inference.server.limits import Limits
from tests.support import writers
from tests.support.disk import room_for
from tests.support.processes import wait_until

HEAD = b"POST /predict HTTP/1.1\r\nHost: here\r\nContent-Length: %d\r\n\r\n"
RED = json.dumps({"text": "red"}).encode()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    with chdir(tmp_path_factory.mktemp("served")):
        writers.save_models("models")
        with_tools = "{% if tools %}{{ tools | tojson }}{% endif %}" + writers.CHATML
        writers.tokenizer(with_tools).save_pretrained("models/llama")
        writers.write_chats("chats.jsonl", writers.conversations(12))
        writers.train("run", *writers.on(Path("models/llama").absolute(), "chats.jsonl"), "training.max_updates=1")
        return framework.load_model("run")


@pytest.fixture
def serve(model):
    with ExitStack() as stack:

        def start(tokens=3, **own):
            app = create_app(model, 2, Limits(**own), {"max_new_tokens": tokens, "min_new_tokens": tokens})
            listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
            server, place = connections.server_for(app, Limits(**own)), listener.getsockname()
            (thread := threading.Thread(target=server.run, args=[[listener]])).start()
            stack.callback(thread.join, 30)
            stack.callback(setattr, server, "should_exit", True)

            def send(content):
                (connection := stack.enter_context(socket.create_connection(place, 30))).sendall(content)
                return connection

            url = f"http://127.0.0.1:{place[1]}"
            return SimpleNamespace(
                uvicorn=server,
                send=send,
                ask=lambda **given: requests.post(f"{url}/predict", timeout=30, **given),
                waiting=lambda: requests.get(f"{url}/health", timeout=30).json()["waiting"],
            )

        yield start


@pytest.fixture
def passes(model):
    """The network's passes, each of which now takes 50 ms."""
    made = []
    with model.module.network.register_forward_hook(lambda *_: made.append(time.sleep(0.05))):
        yield made


def status_of(connection):
    return int(connection.recv(4096).split()[1])


def test_what_is_too_much_to_parse_or_to_read_is_refused(serve):
    server = serve()
    form = {"content-type": "application/x-www-form-urlencoded"}
    for words, given in [
        ("over 256 tokens", {"json": {"text": "red " * 750_000}}),
        ("over 256 tokens", {"json": {"text": " " * 10**6}}),
        ("over 256 tokens", {"json": {"messages": [{"role": "user", "content": ""}] * 5000}}),
        ("2,000,000 values", {"data": b"[" + b"[]," * 10**6 + b"[]]"}),
        ("4,096 fields", {"data": b"a=1&" * 10**5, "headers": form}),
    ]:
        refused = server.ask(**given)
        assert (refused.status_code, words in refused.text) == (413, True), refused.text
    assert server.ask(data=RED).ok
    assert "over 4 tokens" in serve(max_tokens=4).ask(json={"text": "red " * 9}).text


def test_tools_and_a_content_of_parts_are_taken_and_counted(serve, model):
    server, tools = serve(), [{"name": "paint", "parameters": {}}]
    expected = model.predict(text="red", tools=tools, generation={"max_new_tokens": 3, "min_new_tokens": 3})
    turns = [{"role": "user", "content": [{"type": "text", "text": "red"}]}]
    assert server.ask(json={"messages": turns, "tools": tools}).json() == expected
    assert server.ask(data={"messages": json.dumps(turns), "tools": json.dumps(tools)}).json() == expected
    assert server.ask(json={"text": "red", "tools": [{"name": "paint", "red " * 10**5: 1}]}).status_code == 413


def test_json_in_a_forms_field_has_the_limit_of_any_other(serve):
    refused = serve().ask(files={"messages": (None, "[" + "[]," * 10**6 + "[]]")})
    assert (refused.status_code, "2,000,000 values" in refused.text) == (413, True)


def test_an_upload_needs_no_room_on_the_disk(serve):
    server = serve()
    with room_for(4096):
        assert server.ask(files={"text": b"red " * 10**6}).status_code == 413


def test_a_stalled_request_or_a_silent_connection_is_ended(serve, monkeypatch):
    monkeypatch.setattr(limits, "SILENT_SECONDS", 0.2)
    server = serve()
    stalled = [server.send(content) for content in (b"", HEAD[:20], HEAD % 100 + b"{")]
    assert list(map(status_of, stalled)) == [408] * 3
    wait_until(lambda: not server.uvicorn.server_state.connections, 10)


def test_a_full_server_answers_503_and_still_tells_its_health(serve, monkeypatch):
    monkeypatch.setattr(connections, "_SPARE_CONNECTIONS", 3)
    server = serve(max_connections=2)
    uploads = [server.send(HEAD % len(RED) + RED[:1]) for _ in range(2)]
    wait_until(lambda: server.ask(data=b"[]").status_code == 503, 10)
    silent = [server.send(b"") for _ in range(6)]
    assert (status_of(silent[0]), server.waiting()) == (503, 0)
    uploads[0].sendall(RED[1:])
    assert status_of(uploads[0]) == 200


def test_the_bodies_in_hand_are_limited_together(serve):
    server = serve(max_mb=1)
    for _ in range(8):
        server.send(HEAD % 2**20 + bytes(2**20 - 1))
    wait_until(lambda: "8 times --max-mb" in server.ask(data=b"[]" + b" " * 100).text, 10)


def test_work_ends_when_its_client_leaves(serve, passes):
    server, body = serve(tokens=200), json.dumps([{"text": "red"}] * 9).encode()
    client = server.send(HEAD % len(body) + body)
    wait_until(lambda: len(passes) > 4, 30)
    assert server.waiting() == 7
    client.close()
    wait_until(lambda: server.waiting() == 0, 10)
    made = len(passes)
    time.sleep(0.3)
    assert len(passes) <= made + 1 < 200


def test_a_request_past_its_time_gets_503_and_the_next_is_right(serve, model, passes):
    expected = model.predict(text="red", generation={"max_new_tokens": 3, "min_new_tokens": 3})
    late = serve(tokens=200, timeout=0.3).ask(data=RED)
    assert (late.status_code, "--timeout" in late.text) == (503, True)
    time.sleep(0.3)
    assert serve().ask(data=RED).json() == expected
    assert len(passes) < 50


@pytest.mark.parametrize(("tokens", "seconds", "status"), [(6, 20, 200), (200, 0.1, 503)])
def test_a_server_that_stops_finishes_its_requests_or_answers_503(serve, passes, monkeypatch, tokens, seconds, status):
    monkeypatch.setattr(limits, "STOP_SECONDS", seconds)
    server = serve(tokens)
    client = server.send(HEAD % len(RED) + RED)
    wait_until(lambda: passes, 30)
    server.uvicorn.should_exit = True  # As its handler of SIGTERM does.
    assert status_of(client) == status
