"""/v1/chat/completions, asked by the `openai` client. The server is a thread of this process, on loopback."""

import base64
import json
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, chdir, contextmanager
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import openai
import pytest
import requests

import framework
from framework.data.task_adapter import TaskAdapter, TaskAdapters
from framework.inference.server.app import create_app
from framework.inference.server.connections import server_for
from framework.inference.server.limits import Limits
from framework.tasks.language.drafts import Drafting
from framework.tasks.language.processing.processor import ChatProcessor
from framework.tasks.language.processing.text_format import TextFormat
from tests.support import runs, writers
from tests.support.processes import wait_until

CAT = [{"role": "user", "content": "a cat"}]
HEAD = b"POST /v1/chat/completions HTTP/1.1\r\nHost: here\r\nContent-Length: %d\r\n\r\n"
LONG = {"max_new_tokens": 200, "min_new_tokens": 200}
# The tests share a model with their servers, and an answer is sent before the model's thread has left its batch.
IN_USE = threading.Lock()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    with chdir(folder := tmp_path_factory.mktemp("chats")):
        writers.save_models("models")
        writers.write_chats("chats.jsonl", writers.conversations(12))
        writers.write_pictures(".")
    return folder


def trained(folder, name, kind="causal_lm", file="chats.jsonl"):
    return framework.load_model(
        writers.train(folder / name, *writers.on(folder / "models" / name, folder / file, kind)).save_dir
    )


@pytest.fixture(scope="module")
def model(folder):
    (model := trained(folder, "llama")).predict(text="a")  # The fast generator checks itself before any hook is set.
    return model


@pytest.fixture
def serve(model, monkeypatch):
    run = framework.TrainedModel.run

    def run_alone(*arguments):
        with IN_USE:
            return run(*arguments)

    monkeypatch.setattr(framework.TrainedModel, "run", run_alone)
    with ExitStack() as stack:

        def start(model=model, generation=None, patience=120, **limits):
            app = create_app(model, 8, Limits(**limits), generation or {}, "mine")
            listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
            server, place = server_for(app, Limits(timeout=patience)), listener.getsockname()
            (thread := threading.Thread(target=server.run, args=[[listener]])).start()
            stack.callback(thread.join, 30)
            stack.callback(setattr, server, "should_exit", True)
            url = f"http://127.0.0.1:{place[1]}/v1"
            client = stack.enter_context(openai.OpenAI(base_url=url, api_key="none", max_retries=0, timeout=60))

            def ask(messages=CAT, model="any", **given):
                return client.chat.completions.create(model=model, messages=messages, **given)

            def send(**given):
                connection, body = stack.enter_context(socket.socket()), json.dumps({"messages": CAT} | given).encode()
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
                connection.connect(place)
                connection.sendall(HEAD % len(body) + body)
                return connection

            return SimpleNamespace(client=client, ask=ask, send=send, url=url, uvicorn=server)

        yield start


@contextmanager
def writing(model, text):
    """The model writes this text and ends it. Each of its passes is noted."""
    tokenizer, passes = model.processors["text"].format.tokenizer, []
    ids = [*tokenizer(text).input_ids, tokenizer.eos_token_id]

    def choose(_, arguments, named, output):
        passes.append(passes[-1] + 1 if named["input_ids"].shape[1] == 1 else 0)
        output.logits[:, -1, ids[min(passes[-1], len(ids) - 1)]] = 1e4

    with model.module.network.register_forward_hook(choose, with_kwargs=True):
        yield passes


def both(server, **given):
    """Ask with and without a stream, which must agree. Return the whole answer, and the first choice's pieces."""
    whole = server.ask(**given)
    *chunks, last = server.ask(**given, stream=True, stream_options={"include_usage": True})
    assert (last.choices, last.usage) == ([], whole.usage)
    assert {(chunk.id, chunk.object, chunk.usage) for chunk in chunks} == {(last.id, "chat.completion.chunk", None)}
    for choice in whole.choices:
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(piece.delta.content or "" for piece in own) == choice.message.content
        assert [piece.finish_reason for piece in own] == [*[None] * (len(own) - 1), choice.finish_reason]
        assert own[0].delta.role == choice.message.role == "assistant"
    return whole, [text for chunk in chunks if not chunk.choices[0].index and (text := chunk.choices[0].delta.content)]


def texts(answer):
    return [choice.message.content for choice in answer.choices]


def test_the_client_gets_the_text_of_predict_streamed_and_not(serve, model):
    server, tokenizer = serve(), model.processors["text"].format.tokenizer
    turns = [{"role": "system", "content": "fast"}, *CAT, {"role": "assistant", "content": "sat"}, *CAT]
    whole, _ = both(server, messages=turns)
    assert texts(whole) == [model.predict(messages=turns)["text"]]
    counts = len(writers.prompt_ids(tokenizer, turns)), 6
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens, whole.usage.total_tokens) == (
        *counts,
        sum(counts),
    )
    assert (whole.choices[0].finish_reason, whole.model) == ("length", "mine")
    assert [own.id for own in server.client.models.list()] == [server.client.models.retrieve("mine").id] == ["mine"]
    parts = [{"role": "user", "content": [{"type": "text", "text": "a "}, {"type": "text", "text": "cat"}]}]
    neutral = {"temperature": 0, "presence_penalty": 0.0, "tools": [], "stop": None, "user": "me", "logprobs": False}
    expected = model.predict(text="a cat", generation={"max_new_tokens": 20})["text"]
    assert texts(both(server, messages=parts, **neutral, max_tokens=20)[0]) == [expected]
    long = [{"role": "user", "content": "a" + " cat" * 210}]  # Its answer outgrows the positions.
    expected = model.predict(messages=long, generation={"max_new_tokens": 45})["text"]
    assert texts(both(server, messages=long, max_completion_tokens=45)[0]) == [expected]
    with server.client.chat.completions.stream(model="mine", messages=CAT, stop="\0") as stream:
        assert "".join(event.delta for event in stream if event.type == "content.delta") == texts(server.ask())[0]
    raw = requests.post(f"{server.url}/chat/completions", json={"messages": CAT, "stream": True}, timeout=60)
    assert (raw.headers["content-type"], raw.text[-16:]) == ("text/event-stream", "\n\ndata: [DONE]\n\n")
    assert texts(both(serve(generation={"num_beams": 2}))[0]) == [
        model.predict(text="a cat", generation={"num_beams": 2})["text"]
    ]


def test_a_seed_repeats_each_choice_and_without_one_each_answer_is_new(serve, model):
    server, drawn = serve(), {"temperature": 1.5, "top_p": 0.95, "seed": 7}
    whole, _ = both(server, n=3, **drawn)
    assert texts(whole)[0] == model.predict(text="a cat", generation={"do_sample": True} | drawn)["text"]
    assert (len(set(texts(whole))), [choice.index for choice in whole.choices]) == (3, [0, 1, 2])
    with ThreadPoolExecutor(6) as clients:
        answers = list(clients.map(lambda seed: texts(server.ask(**drawn | {"seed": seed}))[0], [7, -1, *[None] * 4]))
    assert (answers[0], len(set(answers))) == (texts(whole)[0], 6)


@pytest.mark.parametrize("is_fast", [True, False])
def test_characters_and_stop_strings_may_span_tokens(serve, model, is_fast, monkeypatch):
    monkeypatch.setattr(model.module, "_packs", is_fast)
    server, text = serve(generation={"max_new_tokens": 60}), "the 猫 sat 😀 on END a mat EN"
    with writing(model, text) as passes:
        whole, pieces = both(server)
        assert (texts(whole), whole.choices[0].finish_reason) == ([text], "stop")
        assert pieces[:5] == ["the", " 猫", " sat", " 😀", " on"]
        for stop, expected in (
            ("END", "the 猫 sat 😀 on "),
            (["at 😀", "mat"], "the 猫 s"),
            ("the", ""),
            ("ENX", text),
        ):
            whole, _ = both(server, stop=stop, n=2)
            assert (texts(whole), whole.choices[1].finish_reason) == ([expected] * 2, "stop")
        passes.clear()
        assert server.ask(stop="猫").usage.completion_tokens == len(passes) == 5
        assert texts(both(server, max_tokens=3)[0]) == ["the \N{REPLACEMENT CHARACTER}"]


def test_reasoning_is_streamed_apart_from_the_answer(serve, model, monkeypatch):
    monkeypatch.setattr(model.processors["text"], "thinks", True)
    monkeypatch.setitem(vars(model.processors["text"]), "around_reasoning", ("<think>", "</think>"))
    server = serve(generation={"max_new_tokens": 60})
    with writing(model, "<think> a dog ran </think> the cat sat"):
        whole, pieces = both(server)
        thoughts = [getattr(chunk.choices[0].delta, "reasoning_content", "") for chunk in server.ask(stream=True)]
        assert (whole.choices[0].message.reasoning_content, pieces) == ("a dog ran", ["the", " cat", " sat"])
        assert list(filter(None, thoughts)) == ["a", " dog", " ran"]
        assert texts(both(server, max_tokens=9)[0]) == [
            model.predict(text="a", generation={"max_new_tokens": 9})["text"]
        ]


def test_no_draft_holds_what_sentencepiece_would_take_back():
    import transformers

    vocabulary = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a"]
    tokenizer = transformers.LlamaTokenizer({piece: number for number, piece in enumerate(vocabulary)}, [])
    tokenizer.save_pretrained("pieces")
    processor = ChatProcessor(TextFormat("pieces"), 64)
    ids, drafts = tokenizer("a 猫 a 😀😀", add_special_tokens=False).input_ids[:-1], []
    drafting = Drafting(processor, SimpleNamespace(hear=lambda draft: not drafts.append(draft.text)), 1, len(ids))
    for count in range(1, len(ids) + 1):
        drafting(ids[:count], False)
    assert drafts[-1] == processor.decode(ids)
    assert "a 猫 a" in drafts
    assert all(drafts[-1].startswith(draft) for draft in drafts)


def test_images_come_as_data_urls_and_nothing_is_fetched(serve, folder, server):
    model, content = trained(folder, "llava", "image_to_text", "pictures.jsonl"), (folder / "0-0.png").read_bytes()
    served, inline = serve(model), f"data:image/png;base64,{base64.b64encode(content).decode()}"

    def showing(url, count=1):
        parts = [{"type": "text", "text": "a cat"}, *[{"type": "image_url", "image_url": {"url": url}}] * count]
        return [{"role": "user", "content": parts}]

    expected = model.predict(text="a cat<image>", image=content)["text"]
    assert texts(both(served, messages=showing(inline))[0]) == [expected] != texts(served.ask())
    path = str(folder / "0-0.png")
    for messages, words in [
        *(
            (showing(url), "No path or other URL")
            for url in (server.offer("a.png", content)[0], path, f"file://{path}")
        ),
        ([{"role": "user", "content": [{"type": "image", "path": path}]}], "messages.0.content.0.type"),
        ([{"role": "user", "value": [{"type": "image", "path": path}]}], "has no content"),
        (showing("data:image/png;base64,AAAA"), "no image of a known format"),
        (showing(inline, 17), "up to 16 images"),
    ]:
        with pytest.raises(openai.BadRequestError, match=words):
            served.ask(messages)
    assert not server.requests
    with pytest.raises(openai.BadRequestError, match="reads no images"):
        serve().ask(showing(inline))


def test_an_encoder_and_decoder_streams_too(serve, folder):
    model = trained(folder, "t5", "seq2seq")
    assert texts(both(serve(model))[0]) == [model.predict(text="a cat")["text"]]


def test_bad_requests_are_refused_by_name_in_the_shape_of_openai(serve):
    server = serve(max_mb=1)
    for name, value in [
        *{"frequency_penalty": 0.5, "logprobs": True, "logit_bias": {"5": 9}, "top_k": 3, "n": 129, "stop": 5}.items(),
        *{"tools": [{"type": "function"}], "response_format": {"type": "json_object"}, "temperature": "1"}.items(),
        *{"max_tokens": 0, "max_completion_tokens": 10**9, "top_p": 1.5, "messages": [], "\N{SNOWMAN}": 1}.items(),
    ]:
        with pytest.raises(openai.BadRequestError) as refused:
            server.ask(extra_body={name: value})
        assert (refused.value.param, refused.value.type) == (name, "invalid_request_error")
    for status, words, given in [
        (400, "nothing to answer", {"messages": [*CAT, {"role": "assistant", "content": "a"}], "stream": True}),
        (400, "differs from max_completion_tokens", {"max_tokens": 2, "max_completion_tokens": 3}),
        (413, "over 256 tokens", {"messages": [{"role": "user", "content": "red " * 999}]}),
        (413, "larger than 1 MB", {"user": "a" * 2**20}),
    ]:
        with pytest.raises(openai.APIStatusError, match=words) as refused:
            server.ask(**given)
        assert (refused.value.status_code, words in refused.value.body["message"]) == (status, True)
    for route, body, status in (("chat/completions", b"{", 400), ("chat/completions", b"[]", 400), ("other", b"", 404)):
        refused = requests.post(f"{server.url}/{route}", body, timeout=60)
        assert (refused.status_code, list(refused.json())) == (status, ["error"])


def test_a_task_of_the_users_needs_no_stream_and_a_classifier_cannot_chat(serve, model):
    class Shouting:
        generates, columns, encode, decode = True, {"text": framework.Column("text")}, print, print

        def predict(self, model, samples):
            return {"text": [sample["text"].upper() for sample in samples]}

    server = serve(replace(model, tasks=TaskAdapters({None: TaskAdapter(Shouting())})))
    assert texts(both(server, stop="T")[0]) == ["A CA"]
    with pytest.raises(openai.BadRequestError, match="no conversation"):
        server.ask(CAT * 2)
    runs.train("run", "training.max_updates=1", config=str(runs.LAB / "configs" / "plain.yaml"))
    server = serve(framework.load_model(Path("run"), trust=True))
    assert not list(server.client.models.list())
    with pytest.raises(openai.BadRequestError, match="generates no text"):
        server.ask()


@pytest.fixture
def passes(model):
    """The rows of each of the network's passes, which now take 20 ms."""
    made = []

    def note(_, arguments, output):
        time.sleep(0.02)
        made.append(len(output.logits))

    with model.module.network.register_forward_hook(note):
        yield made


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_takes_its_row_out_of_a_shared_batch(serve, passes, stream):
    server = serve(generation=LONG)
    first = server.send()
    wait_until(lambda: passes, 30)
    leaving, staying = server.send(stream=stream), server.send(stream=stream)
    wait_until(lambda: requests.get(server.url[:-2] + "health", timeout=30).json()["waiting"] == 2, 30)
    first.close()
    wait_until(lambda: passes[-1] == 2, 30)
    leaving.close()
    wait_until(lambda: passes[-1] == 1, 30)
    staying.close()
    wait_until(lambda: not server.uvicorn.server_state.tasks, 30)
    made = len(passes)
    time.sleep(0.1)
    assert len(passes) <= made + 1 < 200


def test_a_stream_holds_a_place_and_ends_with_an_error_when_its_time_is_up(serve, passes, monkeypatch):
    with pytest.raises(openai.APIError, match="--timeout"):
        list(serve(generation=LONG, timeout=0.3).ask(stream=True))
    monkeypatch.setattr("framework.inference.server.limits.STOP_SECONDS", 0)
    server = serve(generation=LONG, max_connections=1)
    stream = server.ask(stream=True)
    with pytest.raises(openai.InternalServerError, match="--max-connections"):
        server.ask()
    server.uvicorn.should_exit = True  # As its handler of SIGTERM does.
    with pytest.raises(openai.APIError, match="The server is stopping"):
        list(stream)


def test_a_client_that_reads_nothing_holds_up_nobody_and_is_cut_off(serve):
    server = serve(generation=LONG)
    server.send(stream=True, n=8, max_tokens=80)
    (stalled,) = wait_until(lambda: [own for own in server.uvicorn.server_state.connections if own.flow.write_paused])
    assert server.ask(max_tokens=2).usage.completion_tokens == 2
    assert stalled.flow.write_paused
    server = serve(generation=LONG, patience=0.1)
    assert server.send(stream=True, n=8, max_tokens=80).recv(12) == b"HTTP/1.1 200"
    wait_until(lambda: not server.uvicorn.server_state.connections and not server.uvicorn.server_state.tasks, 30)
