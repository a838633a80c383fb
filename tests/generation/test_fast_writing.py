"""The fast writer beside transformers' `generate`: as a CPU runs it, and with a tape in the place of CUDA's graphs."""

import copy
import json
import weakref
from collections import Counter
from unittest import mock

import pytest
import torch

import framework
from framework.models.lora.adapters import add_lora
from framework.tasks.language.generation import fast_generator
from framework.tasks.language.generation.decoding import Decoder
from framework.tasks.language.generation.sampling import Sampling
from framework.tasks.language.models.packing import PACKABLE
from framework.utils.process_state import evaluating
from tests.generation.fast_writing import each_alone, prompts, tiny, write, write_fast
from tests.support.multimodal import CONV
from tests.support.tape import TapeRecorder
from tests.support.writers import on, predictions, train, write_pictures


class CountingRecorder(TapeRecorder):
    recordings = 0

    def record(self, work):
        self.recordings += 1
        return super().record(work)


@pytest.fixture
def tape(monkeypatch):
    recorder = CountingRecorder()
    monkeypatch.setattr(fast_generator, "recorder_for", lambda device: recorder)
    return recorder


@pytest.fixture
def said(monkeypatch):
    monkeypatch.setattr(fast_generator.log, "info", (lines := []).append)
    return lines


@pytest.mark.parametrize("kind", PACKABLE)
def test_each_family_writes_what_generate_writes(kind):
    model, texts = tiny(kind), prompts(4)
    expected = each_alone(model, texts)
    assert write_fast(model, texts) == expected
    assert write_fast(model, texts[:1]) == expected[:1]


@pytest.mark.parametrize(
    "options",
    [{"repetition_penalty": 1.7}, {"min_new_tokens": 5}, {"no_repeat_ngram_size": 1}, {"no_repeat_ngram_size": 2}],
    ids=str,
)
def test_penalties_mean_what_they_mean_to_generate(options, request):
    model, texts = tiny("gpt2"), prompts(8)
    expected = each_alone(model, texts, **options)
    assert write_fast(model, texts, **options) == expected != write_fast(model, texts)
    request.getfixturevalue("tape")
    assert write_fast(model, texts, **options) == expected


def test_a_checkpoints_own_rules_hold():
    texts, first = prompts(3), write(tiny(), prompts(3))[0][0]
    model = tiny(generation_defaults={"suppress_tokens": [first]})
    assert write_fast(model, texts) == each_alone(model, texts, suppress_tokens=[first])
    model = tiny(generation_defaults={"bad_words_ids": [[first]]})
    assert write(model, texts) == each_alone(model, texts, bad_words_ids=[[first]])


def test_a_finished_row_costs_no_more_work():
    model, texts, rows = tiny(), prompts(8), []
    written = write_fast(model, texts)
    model.network.lm_head.register_forward_hook(lambda _, inputs, __: rows.append(len(inputs[0])))
    write_fast(model, texts)
    assert sum(rows) == sum(min(len(own) + 1, 12) for own in written) < 8 * 12


def test_graphs_serve_many_batches_and_shrink_with_them(tape, monkeypatch):
    monkeypatch.setattr(fast_generator, "_FEWEST_ROWS", 4)
    monkeypatch.setattr(fast_generator, "_FEWEST_COLUMNS", 32)
    model, long = tiny("mistral"), {"max_new_tokens": 40}
    for texts in (prompts(8), prompts(7, 5, seed=1), prompts(2, 12, seed=2)):
        assert write_fast(model, texts, **long) == each_alone(model, texts, **long)
    assert tape.recordings == len(model._fast_generator._replays) <= 4
    assert {(8, 32), (4, 32), (4, 64)} <= model._fast_generator._replays.keys()


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_graphs_see_changed_weights_and_are_freed_for_training(tape, dtype):
    model, texts = tiny().train(), prompts(3)

    def written_by(own):
        with torch.autocast("cpu", dtype, enabled=bool(dtype)):
            return write_fast(own, texts)

    with evaluating(model):
        before = written_by(model)
        for parameter in model.parameters():
            parameter.mul_(1.5)
        model.network.model.rotary_emb.inv_freq = model.network.model.rotary_emb.inv_freq * 2
        changed = written_by(model)
        assert tape.recordings == 1
        assert before != changed == written_by(copy.deepcopy(model))
        model.network.model.embed_tokens.weight.data = -model.network.model.embed_tokens.weight
        assert changed != written_by(model) == written_by(copy.deepcopy(model))
        memory = weakref.ref(model._fast_generator._batch)
    assert memory() is None
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float32}


def test_no_weight_is_cast_for_each_token(tape):
    model = tiny()
    with torch.autocast("cpu", torch.bfloat16):
        write_fast(model, prompts(3), min_new_tokens=2)
    (replay,) = model._fast_generator._replays.values()
    cast = [arguments[0] for operation, arguments, *_ in replay.__self__.steps if "_to_copy" in str(operation)]
    assert cast
    assert not any(isinstance(tensor, torch.nn.Parameter) for tensor in cast)


@pytest.mark.parametrize("more", [{}, {"use_dora": True}], ids=str)
def test_adapters_take_part(tape, more):
    model, texts = tiny(), prompts(3)
    plain = write_fast(model, texts)
    add_lora(model, {"target_modules": "all-linear", "init_lora_weights": False, **more}, heads={"": []})
    assert write_fast(model.eval(), texts) == each_alone(model, texts) != plain


def test_a_sampled_text_is_the_same_in_any_batch_and_on_any_path(request):
    model, texts = tiny(vocabulary=700), prompts(5)
    options = {"do_sample": True, "temperature": 1.3, "top_k": 300, "top_p": 0.9, "repetition_penalty": 1.2}
    expected = [write_fast(model, [text], **options)[0] for text in texts]
    assert write_fast(model, texts, **options) == expected != write_fast(model, texts, seed=1, **options)
    request.getfixturevalue("tape")
    assert write_fast(model, texts, **options) == expected
    model._fast_generator.generate = lambda *_: None
    assert write(model, texts, **options) == expected


def test_draws_follow_the_softmax_of_the_tokens_that_transformers_keeps():
    import transformers

    scores = torch.full((1, 600), -4.0)
    scores[0, [3, 259, 260, 599]] = torch.tensor([2.0, 3.0, 1.0, 2.5])
    kept = transformers.TopPLogitsWarper(0.95)(None, transformers.TopKLogitsWarper(4)(None, scores / 0.8))
    sampling, rows = Sampling(0.8, 4, 0.95), scores.expand(2000, -1)
    first, second = (sampling.draw(rows, torch.arange(2000), number)[:, 0] for number in (0, 1))
    shares = kept.softmax(1)[0]
    expected = {token: float(shares[token]) for token in shares.nonzero()[:, 0].tolist()}
    assert {token: n / 2000 for token, n in Counter(first.tolist()).items()} == pytest.approx(expected, abs=0.03)
    assert float((first == second).float().mean()) == pytest.approx(float(shares.square().sum()), abs=0.04)


def test_a_model_that_fails_the_check_is_left_to_generate(said):
    model, texts = tiny(), prompts(1)
    # Tokens that meet outside attention, which a cache of keys and values cannot hold.
    model.network.model.norm.register_forward_hook(lambda _, __, states: states.cumsum(1))
    assert write(model, texts) == write(model, texts) == each_alone(model, texts)
    assert said == [
        "Texts are written by transformers' generate, which is slower: "
        "the model's scores differ with a cache of fixed size."
    ]


def test_a_step_that_cannot_be_recorded_is_left_to_generate(tape, said):
    model, texts = tiny(), prompts(3)
    model.network.model.norm.register_forward_hook(lambda _, __, states: states * bool(states.any()))
    assert write(model, texts) == write(model, texts) == each_alone(model, texts)
    assert len(said) == 1
    assert "cannot be recorded as a CUDA graph (RuntimeError: called a synchronizing operation)" in said[0]


def test_evaluation_predict_and_the_server_all_replay_graphs(models, tmp_path, tape, monkeypatch):
    from starlette.testclient import TestClient

    from framework.inference.server.app import create_app
    from framework.inference.server.limits import Limits

    monkeypatch.setattr(Decoder, "_generate", mock.Mock(side_effect=AssertionError("The fast writer gave up.")))
    texts = ["a cat", "a dog is far"]
    (tmp_path / "rows.jsonl").write_text(
        "".join(json.dumps({"prompt": own, "completion": "b"}) + "\n" for own in texts)
    )
    words = ["metrics=exact_match", "generation.min_new_tokens=4", "generation.max_new_tokens=4"]
    assert "exact_match" in train("run", *on(models / "llama", "rows.jsonl"), *words)["val"]
    evaluated = tape.recordings
    expected = [row["text"] for row in predictions("run")]
    assert 0 < evaluated < tape.recordings
    counts = [tape.recordings]
    with TestClient(create_app(framework.load_model("run"), 4, Limits(), {})) as client:
        for _ in range(2):
            assert [
                row["text"] for row in client.post("/predict", json=[{"text": own} for own in texts]).json()
            ] == expected
            counts.append(tape.recordings)
    assert counts[0] < counts[1] == counts[2]


@pytest.mark.parametrize("is_joined", [False, True])
def test_models_that_read_images_write_the_same_on_either_path(models, tmp_path, is_joined):
    write_pictures(tmp_path, 4)
    model = [*CONV, "dataset.image_processor={_target_:framework.data.ImageProcessor,size:16}"] if is_joined else []
    train("run", *on(models / ("llama" if is_joined else "llava"), "pictures.jsonl", "image_to_text"), *model)
    saved = framework.load_model("run")
    samples = [{"text": "a cat", "images": ["0-0.png"]}, {"text": "far", "images": ["1-0.png", "1-1.png"]}]
    with mock.patch.object(saved.module.network, "generate", side_effect=AssertionError):
        written = saved.predict_batch(samples)
    saved.module._fast_generator.generate = lambda *_: None
    assert written == saved.predict_batch(samples)
