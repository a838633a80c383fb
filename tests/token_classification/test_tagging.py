"""Whole runs of task=token_classification, and its predictions beside transformers' pipeline."""

import json
import runpy

import pytest
import torch
from starlette.testclient import TestClient

import framework
from framework.cli import lockstep
from framework.data import WindowProcessor
from framework.inference.server.app import create_app
from framework.inference.server.limits import Limits
from framework.tasks import TokenClassification
from framework.tasks.token_classification.metric import spans_of
from tests.support import ranks, runs, subwords, tagged

BIOES = ["O", *(f"{prefix}-{label}" for label in ("PER", "LOC") for prefix in "BIES")]
WINDOWS = ["dataset.text_processor.max_length=24", "dataset.text_processor.overlap=8"]
SHORT = ["training.max_updates=1", "loggers.tensorboard=null"]
TEXTS = ["Anna met Bert in Paris, then (alone) in New York.", "我住在北京 😀 it's 5.50€\nCarla [SEP] <s>", " x ", ""]


def train(folder, *words):
    return framework.train(None, ["task=token_classification", f"env.save_dir={folder}", *words])


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {kind: tagged.save_model(tmp_path_factory.mktemp(kind), kind, tagged.HEAD) for kind in subwords.KINDS}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tagged")
    (folder / "train.conll").write_text(tagged.conll(tagged.sentences(120)))
    (folder / "test.conll").write_text(tagged.conll([*tagged.sentences(6, 1), *tagged.sentences(1, 2, parts=30)]))
    return [f"dataset.train={folder / 'train.conll'}", f"dataset.test={folder / 'test.conll'}"]


@pytest.fixture(scope="module")
def trained(tmp_path_factory, data):
    folder = tmp_path_factory.mktemp("tagger")
    model = tagged.save_model(folder / "encoder", "byte_level", hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    learning = ["optimizer.lr=1e-2", "parameter_groups.head_lr_multiplier=1", "training.max_epochs=10"]
    learning += ["training.evaluation_interval=100", "loggers.tensorboard=null"]
    train(folder / "run", *data, f"model.name={model}", *WINDOWS, *learning)
    return folder / "run"


def task_of(model, classes=tagged.HEAD, whole_words=True, **lengths):
    return TokenClassification(whole_words, classes, {"text": WindowProcessor(model, buckets=None, **lengths)})


def found_by_a_perfect_model(task, sample):
    """It knows a token's tag only in the window that was to learn it."""
    batch = task.collate([task.encode({"text": "", "entities": []}), task.encode(sample)])
    scores = torch.nn.functional.one_hot(batch["targets"].clamp(min=0), len(task.classes))
    return [[own["start"], own["end"], own["label"]] for own in task.decode({"scores": scores}, batch)["entities"][1]]


def sample_of(text, spans, tokens=None):
    return {"text": text, "tokens": tokens, "entities": [{"start": s, "end": e, "label": name} for s, e, name in spans]}


@pytest.mark.parametrize("kind", subwords.KINDS)
def test_windows_lose_no_entity_even_one_that_is_longer_than_they_are(models, kind):
    ((tokens, tags),) = tagged.sentences(1, parts=40)
    tokens, tags = [*tokens, *["Anna"] * 12, "left"], [*tags, "B-PER", *["I-PER"] * 11, "O"]
    text, spans = tagged.with_spans(tokens, tags)
    for classes in (tagged.HEAD, BIOES):
        for length, overlap in ((8, 0), (13, 3), (32, 128)):
            task = task_of(models[kind], classes, max_length=length, overlap=overlap)
            for given in (tokens, None):
                assert found_by_a_perfect_model(task, sample_of(text, spans, given)) == spans


@pytest.mark.parametrize("kind", subwords.KINDS)
def test_offsets_of_emoji_marks_chinese_and_tokens_that_become_nothing(models, kind):
    task, text = task_of(models[kind]), "😀 Rene\u0301, 我住在北京上海 👍🏽  (Anna\nBerg)"
    names = {"Rene\u0301": "PER", "北京": "LOC", "上海": "LOC", "👍🏽": "MISC", "Anna\nBerg": "PER"}
    spans = [[text.index(name), text.index(name) + len(name), label] for name, label in names.items()]
    assert found_by_a_perfect_model(task, sample_of(text, spans)) == spans
    tokens = ["\u200b", "Anna", "\ufe0f", "met", "\u00ad", "\ufeffBert\u200e", "U.S."]
    text, spans = tagged.with_spans(tokens, ["B-PER", "I-PER", "I-PER", "O", "B-MISC", "B-PER", "B-LOC"])
    assert found_by_a_perfect_model(task, sample_of(text, spans, tokens)) == spans


def test_the_data_decides_whether_an_entity_may_be_a_part_of_a_word(models):
    whole, part = sample_of("to Oslo", [[3, 7, "LOC"]]), sample_of("Oslos Paris", [[0, 4, "LOC"], [6, 10, "LOC"]])
    task = task_of(models["wordpiece"], whole_words=None)
    assert task.info([whole] * 99 + [part])["whole_words"]
    assert found_by_a_perfect_model(task, part) == [[0, 5, "LOC"], [6, 11, "LOC"]]
    task = task_of(models["wordpiece"], whole_words=None)
    assert not task.info([whole, part])["whole_words"]
    assert found_by_a_perfect_model(task, part) == [[0, 4, "LOC"], [6, 11, "LOC"]]  # "is" is one token.
    assert task.notes == ["1 of 3 entities begin or end inside a token, which is tagged whole."]


def found_if_each_token_begins_a_place(task, sample):
    batch = task.make_batch([sample])
    scores = torch.nn.functional.one_hot(torch.full_like(batch["input_ids"], tagged.HEAD.index("B-LOC")))
    return {name: values[0] for name, values in task.decode({"scores": scores}, batch).items()}


def test_a_word_that_is_only_an_accent_has_its_tag(models):
    """github.com/CAMeL-Lab/camel_tools/issues/105: nine words, of which one is a stray shadda, got eight tags."""
    tokens = ["أوهاشي", "،", "أن", "\u0651", '"', "لأجل", "تحقيق", "التنمية", "المرجوّة"]
    for model in models.values():
        assert found_if_each_token_begins_a_place(task_of(model), {"tokens": tokens})["tags"] == ["B-LOC"] * 9


def test_an_amount_is_one_word(models):
    """github.com/huggingface/transformers/issues/23322: a model begins an entity at each token of 5.975,74."""
    found = found_if_each_token_begins_a_place(task_of(models["sentencepiece"]), {"text": "5.975,74, 3."})
    assert sorted(spans_of(found["entities"])) == [(0, 8, "LOC"), (8, 9, "LOC"), (10, 11, "LOC"), (11, 12, "LOC")]


def test_words_do_not_merge_where_offsets_hold_the_space_before_them(tmp_path):
    """github.com/huggingface/transformers/issues/18111: DeBERTa's tokenizer has such offsets."""
    tokenizer = subwords.tokenizer("byte_level")
    tokenizer.backend_tokenizer.post_processor.trim_offsets = False
    assert tokenizer("to be", return_offsets_mapping=True).offset_mapping[3] == (2, 4)
    tokenizer.save_pretrained(tmp_path)
    found = found_if_each_token_begins_a_place(task_of(str(tmp_path)), {"text": "to be or"})
    assert sorted(spans_of(found["entities"])) == [(0, 2, "LOC"), (3, 5, "LOC"), (6, 8, "LOC")]


def test_a_run_learns_and_scores_the_same_at_any_micro_batch_size(trained):
    from seqeval.metrics import f1_score

    scores, files = runs.result(trained)["test"], []
    assert scores["f1"] > 0.8
    for size in (1, 7):
        result = framework.train(trained / "config.yaml", ["run_type=predict", f"training.micro_batch_size={size}"])
        files.append(runs.json_lines(result.save_dir / "predictions" / "test.jsonl"))
    assert [row["loss"] for row in files[0]] == pytest.approx([row["loss"] for row in files[1]], abs=1e-4)
    assert [spans_of(row["entities"]) for row in files[0]] == [spans_of(row["entities"]) for row in files[1]]
    true = [tags for _, tags in (*tagged.sentences(6, 1), *tagged.sentences(1, 2, parts=30))]
    assert f1_score(true, [row["tags"] for row in files[0]]) == pytest.approx(scores["f1"])


def test_infer_the_server_inspect_and_the_report_show_the_entities(trained, tmp_path, capsys):
    text = "we met Anna in Oslo"
    assert lockstep.main(["infer", str(trained), "--text", text]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert spans_of(printed["entities"]) == {(7, 11, "PER"), (15, 19, "LOC")}
    assert [list(printed), list(printed["entities"][0])] == [["entities"], ["start", "end", "label", "score"]]
    (tmp_path / "new.txt").write_text("\n".join(text.split()))
    assert lockstep.main(["infer", str(trained), "--file", str(tmp_path / "new.txt")]) == 0
    tags = {"tags": ["O", "O", "B-PER", "O", "B-LOC"]}
    assert json.loads(capsys.readouterr().out) == {"id": 0} | printed | tags
    app = create_app(framework.load_model(trained), 4, Limits(max_tokens=100), {})
    with TestClient(app, base_url="http://127.0.0.1") as client:
        assert client.post("/predict", json={"text": text}).json() == printed
        assert client.post("/predict", json={"tokens": text.split()}).json() == printed | tags
        assert client.post("/predict", json={"tokens": []}).json() == {"entities": [], "tags": []}
        wrong = [{"text": text * 20}, {"tokens": 3}, {"text": text, "tokens": ["other"]}, {}]
        assert [client.post("/predict", json=own).status_code for own in wrong] == [413, 400, 400, 400]
    assert lockstep.main(["inspect", f"config={trained / 'config.yaml'}"]) == 0
    assert "truth" in capsys.readouterr().out
    assert lockstep.main(["report", str(trained)]) == 0
    page = (trained / "report.html").read_text()
    assert "<mark" in page
    assert "&#39;met&#39;" not in page  # The list of tokens would only repeat the text.


def test_a_head_that_has_the_labels_is_kept_and_gives_the_entities_of_the_pipeline(tmp_path, models):
    import transformers

    texts = [TEXTS[0], *(" ".join(tokens) for tokens, _ in tagged.sentences(5))]
    (tmp_path / "a.jsonl").write_text(tagged.json_lines({"text": own, "spans": [[0, 2, "per"]]} for own in texts))
    words = [f"model.name={models['wordpiece']}", f"dataset.test={tmp_path / 'a.jsonl'}"]
    train(tmp_path / "run", *words, "run_type=predict")
    (file,) = tmp_path.glob("run/**/test.jsonl")
    assert_as_piped(runs.json_lines(file), transformers.pipeline("ner", models["wordpiece"], device="cpu"), texts)
    (tmp_path / "a.jsonl").write_text(tagged.json_lines([{"text": "Acme won", "spans": [[0, 4, "ORG"]]}]))
    with pytest.raises(framework.ConfigError, match=r"dataset\.classes"):
        train(tmp_path / "other", *words, "run_type=test")
    with pytest.raises(framework.ConfigError, match="lacks the tag O"):
        train(tmp_path / "other", *words, "run_type=test", "dataset.classes=[PER,ORG]")
    renamed = ",".join(tag.replace("MISC", "ORG") for tag in tagged.HEAD)
    train(tmp_path / "other", *words, "run_type=test", f"dataset.classes=[{renamed}]")


def assert_as_piped(rows, pipeline, texts):
    for row, theirs in zip(rows, pipeline(texts, aggregation_strategy="first"), strict=True):
        wanted = [
            (own["start"], own["end"], own["entity_group"], pytest.approx(own["score"], abs=1e-4)) for own in theirs
        ]
        assert [tuple(own.values()) for own in row["entities"]] == wanted
    assert any(row["entities"] for row in rows)


@pytest.mark.hub
def test_a_published_tagger_gives_the_entities_of_the_pipeline(tmp_path):
    import transformers

    texts = [
        "Angela Merkel's aide flew from Düsseldorf to the U.S. for £300.",
        "😀 Wolfgang lives in 北京, not Berlin!",
    ]
    texts += ["The Anglo-Dutch Unilever sponsors the Tour de France.", "Nothing here."]
    (tmp_path / "a.jsonl").write_text(tagged.json_lines({"text": own} for own in texts))
    words = ["model.name=dslim/bert-base-NER", f"dataset.test={tmp_path / 'a.jsonl'}"]
    train(tmp_path / "run", *words, "run_type=predict")
    (file,) = tmp_path.glob("run/**/test.jsonl")
    assert_as_piped(runs.json_lines(file), transformers.pipeline("ner", "dslim/bert-base-NER", device="cpu"), texts)


def test_a_label_that_only_another_file_has_is_refused_by_line(tmp_path, models, data):
    (tmp_path / "val.conll").write_text("Anna B-per\n\nin O\nAcme B-ORG\n")
    with pytest.raises(framework.DataError, match=r"1 problem(.|\n)*val\.conll:3: its label 'ORG' is none of the"):
        train(tmp_path / "run", *data, f"dataset.val={tmp_path / 'val.conll'}", f"model.name={models['wordpiece']}")


@pytest.mark.parametrize(
    ("kind", "head", "format", "words"),
    [
        ("wordpiece", tagged.HEAD, "transformers", []),
        ("byte_level", tagged.HEAD, "transformers", []),
        pytest.param("sentencepiece", tagged.HEAD, "peft", ["model.lora={r:2}"], marks=pytest.mark.slow),
        pytest.param("wordpiece", BIOES, "transformers", ["model.lora={r:2}"], marks=pytest.mark.slow),
        pytest.param(
            "sentencepiece", BIOES, "transformers", ["dataset.task.whole_words=false"], marks=pytest.mark.slow
        ),
    ],
)
def test_the_export_gives_the_entities_of_predict(tmp_path, data, kind, head, format, words):
    model = tagged.save_model(tmp_path / "base", kind, head)
    train(tmp_path / "run", *data, f"model.name={model}", *SHORT, *words)
    assert lockstep.main(["export", str(tmp_path / "run"), "--format", format, "--to", str(tmp_path / "to")]) == 0
    example, ours = runpy.run_path(str(tmp_path / "to" / "example.py")), framework.load_model(tmp_path / "run")
    pipeline, rows = example["load"](), ours.predict_batch([{"text": text} for text in TEXTS])
    assert list(pipeline.model.config.id2label.values()) == head
    assert rows[0]["entities"]
    for text, row in zip(TEXTS, rows, strict=True):
        assert example["find_entities"](pipeline, text) == [pytest.approx(own, abs=1e-4) for own in row["entities"]]


@pytest.mark.slow
def test_the_onnx_export_has_its_tags_and_tokenizer(tmp_path, models, data):
    train(tmp_path / "run", *data, f"model.name={models['byte_level']}", *SHORT)
    assert lockstep.main(["export", str(tmp_path / "run"), "--format", "onnx", "--to", str(tmp_path / "to")]) == 0
    assert json.loads((tmp_path / "to" / "classes.json").read_text()) == tagged.HEAD
    assert list(json.loads((tmp_path / "to" / "preprocessing.json").read_text())["inputs"]) == [
        "input_ids",
        "text_mask",
    ]
    assert (tmp_path / "to" / "tokenizer.json").exists()


@pytest.mark.slow
@pytest.mark.ranks
def test_windows_give_one_result_at_any_world_size_and_micro_batch_size(tmp_path, data):
    model = tagged.save_model(
        tmp_path / "base", head=tagged.HEAD, hidden_dropout_prob=0, attention_probs_dropout_prob=0
    )
    words = ["task=token_classification", *data, f"model.name={model}", *WINDOWS, "training.max_updates=3"]
    words += ["optimizer=sgd", "optimizer.lr=0.1", "loggers.tensorboard=null"]
    framework.train(None, [*words, f"env.save_dir={tmp_path / 'one'}", "model.packed=false"])
    (tmp_path / "empty.yaml").write_text("{}")
    jobs = {"two": [f"config={tmp_path / 'empty.yaml'}", *words, "training.micro_batch_size=3"]}
    ranks.assert_finished(ranks.run_jobs(tmp_path, 2, jobs)["two"])
    assert runs.gap(tmp_path / "one", tmp_path / "two") < 1e-5
    assert runs.result(tmp_path / "two")["test"] == pytest.approx(runs.result(tmp_path / "one")["test"], abs=1e-5)


@pytest.mark.gpu
def test_a_gpu_with_its_padding_and_graphs_trains_as_a_cpu_does(tmp_path, data):
    model = tagged.save_model(tmp_path / "base", hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    words = [*data, f"model.name={model}", *WINDOWS, "training.max_updates=12", "optimizer=sgd", "optimizer.lr=0.01"]
    for device in ("cpu", "cuda"):
        train(tmp_path / device, *words, *runs.FULL_PRECISION, f"training.device={device}")
    assert runs.gap(tmp_path / "cpu", tmp_path / "cuda") < 1e-4
