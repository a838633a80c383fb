"""`lockstep serve`, as a process on loopback."""

import base64
import io
import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import requests
from PIL import Image
from starlette.testclient import TestClient

import framework
from framework.inference.server.app import create_app
from framework.inference.server.limits import Limits
from tests.support import multimodal, runs, writers
from tests.support.multimodal import TINY, shop
from tests.support.processes import BIN, wait_until


def encoded(content):
    return base64.b64encode(content).decode()


def saved(image, format):
    image.save(file := io.BytesIO(), format)
    return file.getvalue()


def test_32_clients_get_predicts_answers_among_bad_requests(start, server):
    rows = multimodal.write_shop("shop", count=64)
    run = framework.train(None, [*shop("shop"), *TINY["concat"], "training.max_updates=3"]).save_dir
    command = start(BIN / "lockstep", "serve", run, "--port=0", "--max-mb=1")
    url = wait_until(lambda: re.search(r"http://[\d.]+:\d+", command.output), explain=lambda: command.output)[0]
    assert {own.laddr.ip for own in psutil.Process(command.process.pid).net_connections()} == {"127.0.0.1"}
    photos = [Path("shop/photos", row["photo"]).absolute() for row in rows]
    photo, link = photos[0].read_bytes(), server.offer("photo.png", photos[0].read_bytes())[0]
    good = {"image": encoded(photo), "text": "a"}
    bad = [
        (400, "No path or URL is opened", {"json": good | {"image": str(photos[0])}}),
        (400, "No path or URL is opened", {"data": {"image": link, "text": "a"}}),
        (400, "No path or URL is opened", {"json": good | {"image": {"path": str(photos[0])}}}),
        (400, "no image of a known format", {"files": {"image": saved(Image.new("RGB", (4, 4)), "EPS")}}),
        (400, "over 64 megapixels", {"files": {"image": saved(Image.new("1", (9000, 9000)), "PNG")}}),
        (400, "Sample 1: .*cannot be read as an image", {"json": [good, good | {"image": encoded(photo[:-40])}]}),
        (400, "needs image as well", {"json": {"text": "a"}}),
        (400, "Did you mean 'text'", {"json": good | {"txet": "a"}}),
        (400, "must be a text", {"json": good | {"text": ["a"]}}),
        (400, "must be a JSON object", {"json": "a"}),
        (400, "has no tasks", {"json": good, "params": {"task": "a"}}),
        *((400, "neither JSON nor a form", {"data": body}) for body in (b"{", b"[" * 10**5, b'{"text": "\\ud800"}')),
        (400, "", {"data": b"x", "headers": {"content-type": "multipart/form-data; boundary=y"}}),
        (413, "larger than 1 MB", {"data": iter([bytes(2**19)] * 3)}),
        (413, "may have 1,024", {"json": [{}] * 1025}),
    ]

    def ask(number):
        content, text = photos[number].read_bytes(), rows[number]["title"] + " very" * number
        forms = [
            {"json": {"image": encoded(content), "text": text}},
            {"files": {"image": content}, "data": {"text": text}},
        ]
        if number < len(bad):
            refused = requests.post(f"{url}/predict", timeout=60, **bad[number][2])
            assert refused.status_code == bad[number][0], refused.text
            assert re.search(bad[number][1], refused.json()["detail"])
        return requests.post(f"{url}/predict", timeout=60, **forms[number % 2]).json(), {"image": content, "text": text}

    model = framework.load_model(run)
    with ThreadPoolExecutor(32) as clients:
        for answer, sample in clients.map(ask, range(64)):
            assert answer == {key: pytest.approx(value, abs=1e-5) for key, value in model.predict(**sample).items()}
    assert not server.requests
    assert requests.get(f"{url}/health", timeout=9).json()["status"] == "ok"
    assert requests.get(f"{url}/docs", timeout=9).ok
    body = requests.get(f"{url}/openapi.json", timeout=9).json()["paths"]["/predict"]["post"]["requestBody"]
    assert body["content"]["multipart/form-data"]["schema"]["properties"].keys() == {"image", "text"}
    command.process.terminate()
    command.wait(30)
    assert "Traceback" not in command.output
    command.assert_leaves_nothing()


def client_of(model, **generation):
    return TestClient(create_app(model, 4, Limits(max_mb=1), generation), base_url="http://127.0.0.1")


def test_samples_that_wait_run_together():
    runs.train("run", "training.max_epochs=1", config=str(runs.LAB / "configs" / "plain.yaml"))
    model, sizes = framework.load_model("run", trust=True), []
    model.module.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    samples = [{"input_0": [number / 7] * model.task.own._tensor_inputs["input_0"]["shape"][0]} for number in range(9)]
    with client_of(model) as client:
        answers = client.post("/predict", json=samples).json()
        assert sizes == [4, 4, 1]
        assert answers[5]["scores"] == pytest.approx(model.predict(**samples[5])["scores"], abs=1e-6)
        for value, cause in (("a.npy", "must be an array of float32"), ([1], "cannot take")):
            refused = client.post("/predict", json={"input_0": value})
            assert (refused.status_code, cause in refused.text) == (400, True)


def test_a_tables_cell_is_never_a_path():
    rows = multimodal.write_shop("shop", count=40)
    multimodal.write_csv(
        "shop/table.csv", [{"photo": r["photo"], "size": n % 7, "kind": r["category"]} for n, r in enumerate(rows)]
    )
    words = ["dataset=table", "dataset.root=shop", "dataset.train=table.csv", "dataset.images=photos", "model=tabular"]
    words += ["dataset.target=kind", *multimodal.CONV, "dataset.image_processor.size=16", "training.max_updates=1"]
    model, photo = framework.load_model(framework.train(None, words).save_dir), Path("shop/photos", rows[0]["photo"])
    with client_of(model) as client:
        answer = client.post("/predict", data={"Size": "3", "other": "x"}, files={"photo": photo.read_bytes()}).json()
        assert answer["scores"] == pytest.approx(model.predict(photo=photo, size=3)["scores"])
        assert client.post("/predict", json={"size": None, "photo": None}).status_code == 200
        for name in ("photo", "PHOTO "):
            assert "No path or URL" in client.post("/predict", json={"size": 3, name: str(photo)}).text


def test_a_model_that_writes_takes_messages_of_text_alone():
    writers.save_models("models")
    writers.write_pictures(Path("pictures"))
    writers.write_chats("chats.jsonl", writers.conversations(12))
    writers.train("run", *writers.on(Path("models/llama").absolute(), "chats.jsonl"), "training.max_updates=1")
    model, turns = framework.load_model("run"), [{"role": "user", "content": "red"}]
    with client_of(model, max_new_tokens=3) as client:
        expected = model.predict(messages=turns, generation={"max_new_tokens": 3})
        assert client.post("/predict", json={"messages": turns}).json() == expected
        turns[0]["content"] = [{"type": "image", "image": "pictures/0.png"}]
        for messages in (turns, json.dumps(turns)):
            assert "with texts alone" in client.post("/predict", json={"messages": messages}).text
