"""Targets, answers and scores of task=question_answering, and whole runs of it."""

import json
import runpy
from pathlib import Path

import pytest
import torch
from starlette.testclient import TestClient
from torchmetrics.functional.text import squad

import framework
from framework.cli import lockstep
from framework.data.processors.windows import WindowProcessor
from framework.inference.server.app import create_app
from framework.inference.server.limits import Limits
from framework.tasks.question_answering.answers import located
from framework.tasks.question_answering.loss import AnswerLoss
from framework.tasks.question_answering.metric import SQuAD
from framework.tasks.question_answering.task import QuestionAnswering
from tests.support import questions, ranks, runs, subwords

WINDOWS = ["dataset.text_processor.max_length=64", "dataset.text_processor.overlap=24", "loggers.tensorboard=null"]


def train(folder, *words):
    return framework.train(None, ["task=question_answering", f"env.save_dir={folder}", *words])


@pytest.fixture(scope="module")
def readers(tmp_path_factory):
    return {kind: questions.save_reader(tmp_path_factory.mktemp(kind), kind) for kind in subwords.KINDS}


@pytest.fixture(scope="module")
def trained(tmp_path_factory, readers):
    folder = tmp_path_factory.mktemp("questions")
    for seed, (split, count) in enumerate({"train": 30, "test": 4}.items()):
        questions.write_squad(folder / f"{split}.json", questions.articles(count, seed, unanswerable=True))
    data = [f"dataset.{split}={folder / split}.json" for split in ("train", "test")]
    settings = ["optimizer.lr=2e-2", "training.max_epochs=6", "training.early_stop.patience=null"]
    train(folder / "run", *data, f"model.name={readers['wordpiece']}", *WINDOWS, *settings)
    return folder


def task_of(reader, max_length=48, **arguments):
    return QuestionAnswering(**arguments, processors={"text": WindowProcessor(str(reader), max_length, 20, None)})


def batch_of(task, context, *answers):
    samples = [{"question": "who?", "context": context, "answers": located(own, context)} for own in answers]
    return {**task.collate(list(map(task.encode, samples))), "id": list(range(len(samples)))}


def perfect(batch):
    """The scores of a model that has learnt the targets, and gives padding more than any token."""
    return {f"{edge}_logits": 30.0 * batch[f"answer_{edge}s"] + 99 * ~batch["text_mask"] for edge in ("start", "end")}


@pytest.mark.parametrize("kind", subwords.KINDS)
def test_targets_lead_back_to_the_users_own_characters(readers, kind):
    texts = [
        "👩‍🔬",
        "cafe\u0301",
        "北京",
        "住",
        "上海",
        "[SEP] <s>",
        "Bob",
        "a\u00a0man",
        "e\u0301e\u0301",
        "👍🏽",
        "Eve",
    ]
    context = "  👩‍🔬 met  cafe\u0301,\t我住在北京上海。 [SEP] <s> ﬁne Bob. a\u00a0man " + "the in an " * 30
    context += "\r\ne\u0301e\u0301 👍🏽 Eve"
    task = task_of(readers[kind], max_answer_length=30, allow_no_answer=True)
    batch = batch_of(task, context, *([(text, context.index(text))] for text in texts), [])
    found = task.decode(perfect(batch), batch)
    assert len(batch["input_ids"]) > 3 * len(texts)
    assert found["answer"] == [*texts, ""]
    assert found["answer"] == [context[start:end] for start, end in zip(found["start"], found["end"], strict=True)]
    assert found["score"] == pytest.approx([1] * (len(texts) + 1))  # Also for an answer that two windows hold.
    assert float(AnswerLoss()(perfect(batch), batch)) < 1e-4


def test_an_answer_is_widened_to_whole_words_and_one_longer_than_a_window_is_learnt_in_part(readers):
    task, context = task_of(readers["sentencepiece"], max_answer_length=99), "in Berlin. " + "an " * 60
    batch = batch_of(task, context, [("erl", 4)], [(context[11:], 11)])
    short, long = task.decode(perfect(batch), batch)["answer"]
    assert short == "Berlin"
    assert long.split() == ["an"] * 20


@pytest.mark.parametrize("kind", subwords.KINDS)
def test_an_answer_without_an_offset_is_learnt_in_every_window_that_holds_one_of_its_places(readers, kind):
    context = "".join(f"{'the ' * (number % 7)}a  man in " for number in range(60))
    batch = batch_of(task_of(readers[kind]), context, [("a man", None)])
    places = [(own["start"], own["end"]) for own in batch["row"][0]["answers"]]
    assert len(places) == 60
    for offsets, starts, ends in zip(batch["offsets"], batch["answer_starts"], batch["answer_ends"], strict=True):
        filled = offsets[offsets[:, 0] < offsets[:, 1]]
        held = [(start, end) for start, end in places if filled.min() <= start and end <= filled.max()]
        assert list(zip(offsets[starts, 0].tolist(), offsets[ends, 1].tolist(), strict=True)) == held


def test_the_loss_is_that_of_transformers_on_the_passages_tokens(readers):
    import transformers

    model = transformers.AutoModelForQuestionAnswering.from_pretrained(readers["wordpiece"])
    batch = batch_of(task_of(readers["wordpiece"]), "the man met Bob in Berlin " * 4, [("Bob in", 12)], [])
    hide = model.qa_outputs.register_forward_hook(
        lambda _, __, out: out.masked_fill(~batch["is_choice"][..., None], -1e4)
    )
    positions = {f"{edge}_positions": batch[f"answer_{edge}s"].int().argmax(1) for edge in ("start", "end")}
    expected = model(batch["input_ids"], batch["text_mask"], **positions).loss
    hide.remove()
    loss = AnswerLoss()
    assert torch.isclose(loss(model(batch["input_ids"], batch["text_mask"]), batch) / loss.count(batch), expected)


def score(kind, answers, true, context, **arguments):
    metric = SQuAD(kind, **arguments)
    metric.update(answers, [{"context": context, "answers": [{"text": text} for text in own]} for own in true])
    return metric.compute()


def by_torchmetrics(answers, true):
    predictions = [{"id": name, "prediction_text": text} for name, text in answers.items()]
    found = squad(predictions, [{"id": name, "answers": {"text": own or [""]}} for name, own in true.items()])
    return {kind: pytest.approx(float(value) / 100, abs=1e-6) for kind, value in found.items()}


def test_the_scores_are_the_official_ones_and_count_characters_in_chinese():
    answers = ["The  Broncos!", "a b b c", "", "x", "", "1,000 \u2013 2", "大元", "an"]
    true = [["Denver Broncos", "broncos"], ["b c d", "b"], [], [], ["x"], ["1000 2"], ["大元通制"], ["theatre"]]
    found = {kind: score(kind, answers, true, "The code 大元通制 is from 1321.") for kind in ("f1", "exact_match")}
    assert found == by_torchmetrics(dict(enumerate(answers)), dict(enumerate(true)))
    chinese = ["《北京》NBA队"], [["北京 NBA"]], "他在《北京》NBA队打球。"
    assert (score("f1", *chinese), score("f1", *chinese, by_character=False)) == (pytest.approx(6 / 7), 0)


def test_a_run_learns_to_answer_and_to_abstain_and_writes_the_official_scripts_file(trained):
    scores = runs.result(trained / "run")["test"]
    assert scores["exact_match"] > 0.8
    framework.train(trained / "run" / "config.yaml", ["run_type=predict"])
    given = {row["id"]: row for row in questions.rows_of(json.loads((trained / "test.json").read_text())["data"])}
    answers = json.loads((trained / "run" / "predictions" / "test.squad.json").read_text())
    true = {name: [own["text"] for own in row["answers"]] for name, row in given.items()}
    assert {kind: scores[kind] for kind in ("f1", "exact_match")} == by_torchmetrics(answers, true)
    assert "" in answers.values()
    model = framework.load_model(trained / "run")
    for row in runs.json_lines(trained / "run" / "predictions" / "test.jsonl"):
        own = given[row.pop("id")]
        assert row.pop("true_answers") == true[own["id"]]
        assert row["answer"] == own["context"][row["start"] : row["end"]]
        assert model.predict(question=own["question"], context=own["context"]) == pytest.approx(row, abs=1e-4)


def test_weights_that_are_scored_in_another_folder_still_abstain(trained, readers, tmp_path):
    data = json.loads((trained / "test.json").read_text())["data"]
    rows = [
        {"question": own["question"], "context": paragraph["context"]}
        for article in data
        for paragraph in article["paragraphs"]
        for own in paragraph["qas"]
    ]
    (tmp_path / "new.json").write_text(json.dumps(rows))
    words = [f"model.name={readers['wordpiece']}", *WINDOWS, f"checkpoint.init_from={trained / 'run'}"]
    train(tmp_path / "other", *words, f"dataset.test={tmp_path / 'new.json'}", "run_type=predict")
    (file,) = tmp_path.glob("other/**/test.jsonl")
    answers = [own["answer"] for own in runs.json_lines(file)]
    assert answers == [own["answer"] for own in framework.load_model(trained / "run").predict_batch(rows)]
    assert "" in answers


def test_infer_the_server_the_report_and_inspect(trained, capsys):
    def printed(*words):
        capsys.readouterr()
        assert lockstep.main(list(map(str, words))) == 0
        return capsys.readouterr().out

    run, sample = trained / "run", {"question": "who is it?", "context": "the an " * 400 + "Q 北京 Z in an"}
    row = json.loads(printed("infer", run, "--text", sample["question"], "--text", sample["context"]))
    assert (row["answer"], row["start"], row["end"]) == ("Q 北京 Z", 2800, 2806)
    lines = printed("infer", run, "--file", trained / "test.json").splitlines()
    assert [json.loads(line)["id"] for line in lines][:2] == ["1-0-who", "1-0-what"]
    with TestClient(create_app(framework.load_model(run), 4, Limits(max_tokens=1000), {})) as client:
        assert client.post("/predict", json=sample).json() == pytest.approx(row)
        assert client.post("/predict", json=sample | {"context": "an " * 1001}).status_code == 413
        assert "it is empty" in client.post("/predict", json=sample | {"question": ""}).text
    printed("report", run)
    page = (run / "report.html").read_text()
    assert min(page.count(">true</small>"), page.count(">predicted</small>")) >= 6
    assert " Z | true]" in printed("inspect", f"config={run / 'config.yaml'}")


@pytest.mark.parametrize(
    ("kind", "format"), [*zip(subwords.KINDS, ("transformers", "peft", "transformers"), strict=True)]
)
def test_the_export_answers_as_predict_does(trained, readers, kind, format):
    lora = ["model.lora.r=2"] if format == "peft" else []
    data = [f"dataset.train={trained / 'test.json'}", "training.max_updates=1", "optimizer.lr=0.1"]
    train("run", *data, f"model.name={readers[kind]}", *WINDOWS, *lora)
    assert lockstep.main(["export", "run", "--format", format, "--to", "exported"]) == 0
    example, model = runpy.run_path("exported/example.py"), framework.load_model("run")
    loaded = example["load"]()
    for row in questions.rows_of(questions.articles(2, 7))[::2]:
        sample = {"question": f" [SEP] {row['context']}", "context": row["context"]}
        assert example["answer"](loaded, **sample) == pytest.approx(model.predict(**sample), abs=1e-5)


@pytest.mark.slow
def test_the_graph_for_onnx_runtime(trained):
    assert lockstep.main(["export", str(trained / "run"), "--format", "onnx", "--to", "graph"]) == 0
    assert json.loads(Path("graph/preprocessing.json").read_text())["outputs"] == ["start_logits", "end_logits"]
    assert Path("graph/tokenizer.json").exists()


@pytest.mark.slow
@pytest.mark.ranks
def test_three_workers_and_any_micro_batch_give_the_weights_and_scores_of_one(trained, readers, tmp_path):
    words = [f"dataset.{split}={trained / split}.json" for split in ("train", "test")]
    words += [f"model.name={readers['byte_level']}", *WINDOWS, "training.max_updates=3", "optimizer=sgd"]
    words += ["optimizer.lr=0.5", "training.batch_size=7"]
    train("one", *words, "training.micro_batch_size=7")
    Path("answering.yaml").write_text("defaults: [{task: question_answering}]\n")
    job = ["config=answering.yaml", *words, "env.save_dir=three", "training.micro_batch_size=1"]
    ranks.assert_finished(ranks.run_jobs(tmp_path, 3, {"three": job}, deadline=200)["three"])
    assert runs.gap("one", "three") < 1e-5
    assert runs.result("three")["test"] == pytest.approx(runs.result("one")["test"], abs=1e-5)


def test_longformer_answers_from_a_long_article(trained):
    """github.com/huggingface/transformers/issues/4762. That model also counts the separators in its input."""
    questions.save_reader("longformer", "byte_level", "longformer", attention_window=8, sep_token_id=2)
    train("run", f"dataset.train={trained / 'test.json'}", "model.name=longformer", *WINDOWS, "training.max_updates=1")
    samples = [{"question": "who </s> is it?", "context": "the man </s> met Bob. " * size} for size in (100, 1)]
    model = framework.load_model("run")
    for sample, row in zip(samples, model.predict_batch(samples), strict=True):
        assert row["answer"] == sample["context"][row["start"] : row["end"]] != ""
        assert row == pytest.approx(model.predict(**sample), abs=1e-6)


def test_an_answer_within_the_passages_first_token_is_learnt_as_that_token(readers):
    """github.com/EuroEval/EuroEval/pull/81"""
    task = task_of(readers["wordpiece"])
    batch = batch_of(task, "the man", [("h", 1)])
    assert task.decode(perfect(batch), batch)["answer"] == ["the"]


def test_an_answer_may_differ_from_its_passage_in_letter_case():
    """github.com/huggingface/transformers/issues/2372"""
    assert located([("la\u00a0città", 3)], "È. La Città") == [{"text": "La Città", "start": 3, "end": 11}]


@pytest.mark.hub
def test_the_default_model_gives_the_answers_of_the_pipeline_of_transformers_4():
    passage = (
        "The harbour at Skagen froze in 1947, and 23 trawlers were trapped for six weeks. Ice covered the Kattegat, so "
        "the fishermen walked to their boats 🚢. A café owner from Århus sold them soup for £0.50 a bowl."
    )
    asked = ["When did the harbour freeze?", "Who sold soup?", "What did a bowl cost?", "How long were they trapped?"]
    contexts = [passage] * 3 + ["It rained all day. " * 60 + passage + " The wind turned west. " * 60]
    Path("asked.json").write_text(
        json.dumps([{"question": q, "context": c} for q, c in zip(asked, contexts, strict=True)])
    )
    folder = train("run", "dataset.test=asked.json", "run_type=predict").save_dir
    found = runs.json_lines(Path(folder, "predictions", "test.jsonl"))
    # These are the answers of pipeline("question-answering") in transformers 4.57.1.
    expected = [("1947", 31, 35), ("Århus", 167, 172), ("£0.50", 192, 197), ("six weeks", 1210, 1219)]
    assert [(row["answer"], row["start"], row["end"]) for row in found] == expected
    assert [row["score"] for row in found[:3]] == pytest.approx([0.97889, 0.42505, 0.98781], abs=1e-4)
