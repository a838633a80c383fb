"""W&B online, against a mock of its server on loopback."""

import gzip
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

import framework

KEY = "d" * 40


class Server(ThreadingHTTPServer):
    """It keeps the rows of one run, and refuses those after `last_taken`."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.rows, self.last_taken = [], 1
        self.has_refused = threading.Event()

    def take(self, offset=0, content=()):
        for number, row in enumerate(map(json.loads, content), offset):
            if row["update"] > self.last_taken:
                self.has_refused.set()
                return False
            self.rows[number : number + 1] = [row]
        return True

    def answer(self, query, variables=None, **others):
        project, variables = {"id": "p", "name": "p", "entity": {"id": "e", "name": "e"}}, variables or {}
        run = {"id": "r", "name": variables.get("name") or "r", "displayName": "r", "config": "{}"}
        run |= {"historyLineCount": len(self.rows), "logLineCount": 0, "eventsLineCount": 0, "tags": []}
        run |= {"historyTail": json.dumps([json.dumps(row) for row in self.rows[-1:]]), "eventsTail": "[]"}
        run |= {"summaryMetrics": "{}", "wandbConfig": '{"t": 1}'}
        if "upsertBucket" in query:
            return {"upsertBucket": {"bucket": run | {"project": project}, "inserted": not self.rows}}
        if "createRunFiles" in query:
            files = [{"name": name, "uploadUrl": f"{self.url}/upload"} for name in variables.get("files", [])]
            return {"createRunFiles": {"runID": "r", "uploadHeaders": [], "files": files}}
        viewer = {"id": "u", "entity": "e", "username": "u", "flags": "{}", "teams": {"edges": []}}
        model = project | {"bucket": run if self.rows else None}
        return {"viewer": viewer, "serverInfo": {"features": []}, "model": model}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body, status, answer = self.rfile.read(int(self.headers.get("Content-Length", 0))), 200, {}
        body = gzip.decompress(body) if self.headers.get("Content-Encoding") == "gzip" else body
        if "file_stream" in self.path:
            lines = json.loads(body).get("files", {}).get("wandb-history.jsonl", {})
            status, answer = 200 if self.server.take(**lines) else 503, {"exitcode": None, "limits": {}}
        elif "graphql" in self.path:
            answer = {"data": self.server.answer(**json.loads(body))}
        self.send_response(status)
        self.send_header("Content-Length", str(len(content := json.dumps(answer).encode())))
        self.end_headers()
        self.wfile.write(content)

    def do_PUT(self):
        self.do_POST()

    def log_message(self, *_):
        pass


@pytest.fixture
def wandb_server(tmp_path, monkeypatch):
    with Server() as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        variables = {"BASE_URL": server.url, "API_KEY": KEY, "MODE": "online", "PROJECT": "p", "ENTITY": "e"}
        variables |= dict.fromkeys(["CONFIG_DIR", "CACHE_DIR", "DATA_DIR"], tmp_path)
        for name, value in variables.items():
            monkeypatch.setenv(f"WANDB_{name}", str(value))
        monkeypatch.setenv("HOME", str(tmp_path))
        yield server
        server.shutdown()


@pytest.mark.slow
def test_the_same_command_sends_the_rows_that_an_outage_lost_and_no_others(wandb_server, monkeypatch):
    class Wait:
        def on_end(self, run):
            assert wandb_server.has_refused.wait(60)

    monkeypatch.setattr("__main__.Wait", Wait, raising=False)
    words = ["loggers=wandb", "training.max_updates=3", "training.log_interval=1", "env.save_dir=run"]
    words += ["callbacks.wait._target_=__main__.Wait"]
    framework.train("digits", [*words, "loggers.wandb.upload_seconds=1"])
    wandb_server.last_taken = 3
    framework.train("digits", words)
    assert [row["update"] for row in wandb_server.rows if "loss/train" in row] == [1, 2, 3]
    assert not [path for path in Path("run").rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()]
