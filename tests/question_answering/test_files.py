"""The files that task=question_answering reads, refuses and divides."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import framework
from framework.data.processors.windows import WindowProcessor
from framework.tasks.question_answering.dataset import Questions
from framework.tasks.question_answering.task import QuestionAnswering
from tests.support import questions
from tests.support.multimodal import write_json_lines

CONTEXT = "👩‍🔬 Art met Bob at the party, in 北京. The art was by Bob."


@pytest.fixture(scope="module")
def reader(tmp_path_factory):
    return str(questions.save_reader(tmp_path_factory.mktemp("reader")))


@pytest.fixture
def prepared(reader):
    def prepare(task=None, **arguments):
        processor, task = WindowProcessor(reader, 64), task or QuestionAnswering()
        builder = Questions(task=task, text_processor=processor, data_dir="data", **{"train": None} | arguments)
        builder.prepare_data()
        return builder

    return prepare


def samples_of(builder, split="test"):
    rows = builder.load(split)
    return [rows.sample(index) for index in range(len(rows))]


def test_every_shape_of_file_gives_the_same_samples(prepared):
    listed = questions.articles(2, unanswerable=True)
    listed[0]["paragraphs"][0]["context"] += "\r\nA second line."
    expected = samples_of(prepared(test=str(questions.write_squad("squad.json", listed))))
    assert [len(own["answers"]) for own in expected] == [1] * 6 + [0] * 2
    nested = questions.rows_of(listed)
    plain = [{name: row[name] for name in ("id", "question", "context")} for row in nested]
    lists = [{name: [own[name] for own in row["answers"]] for name in ("text", "answer_start")} for row in nested]
    texts, starts = ([next(iter(own[name]), None) for own in lists] for name in ("text", "answer_start"))
    shapes = {
        "hub": {"answers": lists},
        "arrays": {"answers": [{name: np.array(own, object) for name, own in row.items()} for row in lists]},
        "objects": {"answers": [row["answers"] for row in nested]},
        "flat": {"Answer": texts, "Answer Start": starts},
        "searched": {"answer_text": texts},
        "flattened": {f"answers.{name}": [own[name] for own in lists] for name in ("text", "answer_start")},
    }
    for name, columns in shapes.items():
        table = pd.DataFrame(plain).assign(**columns)
        table.to_csv(f"{name}.csv", index=False)
        table.to_json(f"{name}.jsonl", orient="records", lines=True)
        table.to_parquet(f"{name}.parquet")
        for ending in ("csv", "jsonl", "parquet"):
            found = samples_of(prepared(test=f"{name}.{ending}"))
            if ending == "csv":
                found = [own | {"context": own["context"].replace("\n", "\r\n")} for own in found]
            assert found == expected, (name, ending)
    write_json_lines("articles.jsonl", listed)
    assert samples_of(prepared(test="articles.jsonl")) == expected
    pd.DataFrame(plain).assign(gold=texts).rename(columns={"context": "doc"}).to_parquet("named.parquet")
    assert samples_of(prepared(test="named.parquet", columns={"context": "doc", "answers": "gold"})) == expected


def test_an_answer_without_an_offset_is_found_as_whole_words_and_one_with_it_as_the_file_counts(prepared):
    given = ["art", "ART", "Bob", "北", "[1]", ["Bob", "by  Bob"], {"text": " Bob ", "answer_start": 11}, 1]
    write_json_lines("rows.jsonl", [{"question": "Who?", "context": f"{CONTEXT} [1]", "answer": own} for own in given])
    starts = [[own["start"] for own in row["answers"]] for row in samples_of(prepared(test="rows.jsonl"))]
    assert starts == [[41], [4, 41], [12, 52], [33], [57], [12, 52, 49], [12], [58]]
    rows = {"question": "Who?", "context": ["One.\r\nTwo.\r\nBob", "  By Bob"], "answer": "Bob", "start": [12, 5]}
    pd.DataFrame(rows).to_csv("rows.tsv", sep="\t", index=False)
    assert [row["context"] for row in samples_of(prepared(test="rows.tsv"))] == rows["context"]


def test_all_problems_are_reported_together_with_their_places(prepared):
    def question(number, text="Bob", start=12, **more):
        return {"id": f"q{number}", "question": "Who?", "answers": [{"text": text, "answer_start": start}]} | more

    qas = [question(1), question(2, start=13), question(3, start=14), question(4, "Eve"), question(5, start=900)]
    qas += [question(6, is_impossible=True), question(7, question=" "), question(8, start="x"), question(1)]
    questions.write_squad("train.json", [{"paragraphs": [{"context": CONTEXT, "qas": qas}, {"qas": "none"}]}])
    Path("val.csv").write_text(f'question,context,answer\nWho?,"{CONTEXT}",Bob\nWho?,"{CONTEXT}",Eve\nWho?,,Bob\n')
    with pytest.raises(framework.DataError) as refusal:
        prepared(train="train.json", val="val.csv")
    for line in [
        "train.json, question 2: its answer 'Bob' is not at 13, where the context has 'ob '; it is at 12 (id q2)",
        "it is at character 12, and the offset seems to count UTF-16 units",
        "train.json, question 4: its answer 'Eve' is not at 12, where the context has 'Bob'; it is nowhere",
        "train.json, question 5: its answer 'Bob' is not at 900, where the context has ended",
        "train.json, question 6: its is_impossible is true, and it has the answer 'Bob'",
        "train.json, question 7: its 'question' is refused: it is empty",
        "train.json, question 8: its offset is 'x'",
        "train.json, question 9: 'q1' is also the id of question 1",
        "train.json, article 1, paragraph 2: its 'qas' is no list of objects",
        "val.csv:3: its answer 'Eve' is not in its context",
        "val.csv:4: its 'context' is refused: it is empty",
    ]:
        assert line in str(refusal.value)


def test_a_file_without_any_answer_is_unlabelled_and_not_unanswerable(prepared):
    rows = [row | {"answers": []} for row in questions.rows_of(questions.articles(3))]
    write_json_lines("hidden.jsonl", rows)
    assert not prepared(test="hidden.jsonl").load("test").has_targets
    with pytest.raises(framework.DataError, match=r"hidden.jsonl:1: no 'answers'"):
        prepared(train="hidden.jsonl")
    labelled = [row | {"split": "train"} for row in questions.rows_of(questions.articles(3, 1))]
    write_json_lines("both.jsonl", [row | {"split": "test"} for row in rows] + labelled)
    builder = prepared(train="both.jsonl")
    assert [builder.load(split).has_targets for split in ("train", "val", "test")] == [True, True, False]


def test_held_out_questions_share_no_article_and_no_passage_with_training(prepared):
    def sides(name, rows, **arguments):
        write_json_lines(name, rows)
        builder, by_id = prepared(train=name, **arguments), {row["id"]: row for row in rows}
        return [[by_id[item["id"]] for item in builder.load(split)] for split in ("train", "val", "test")]

    def are_apart(splits, value):
        return sum(len(set(map(value, own))) for own in splits) == len({value(row) for own in splits for row in own})

    listed = questions.articles(20)
    for number in range(0, 20, 2):  # Two articles that quote one passage stay together.
        copy = listed[number]["paragraphs"][0]["context"].upper()
        listed[number + 1]["paragraphs"].append({"context": copy, "qas": [{"id": number, "question": "Who?"}]})
    rows = questions.rows_of(listed)
    splits = sides("titles.jsonl", rows)
    assert list(map(len, splits)) == [72, 9, 9]
    assert are_apart(splits, lambda row: row["title"])
    splits = sides("few_titles.jsonl", [row | {"title": f"Part {n // 30}"} for n, row in enumerate(rows)])
    assert all(splits)
    assert len(splits[0]) > 60  # Whole titles would leave a third to train on.
    assert are_apart(splits, lambda row: row["context"].lower())

    one_passage = [rows[0] | {"id": number, "question": f"Who is {number}?"} for number in range(20)]
    with pytest.raises(framework.ConfigError, match=r"(?s)too few passages.*dataset.split_by=id"):
        sides("one.jsonl", one_passage)
    assert list(map(len, sides("one.jsonl", one_passage, split_by="id"))) == [16, 2, 2]
    notes = prepared(train="one.jsonl", split_by="id").reading_notes()
    assert "100.0% of the val split's questions are about passages of the train split." in notes


def test_a_pattern_finds_one_version_of_squad(prepared):
    names = {"root": "SQUAD", "train": "train-v*.json", "test": "dev-v*.json"}
    with pytest.raises(framework.ConfigError, match=r"SQUAD has no file named like train-v\*.json"):
        prepared(**names)
    for seed, name in enumerate(("train", "dev")):
        questions.write_squad(f"SQUAD/{name}-v2.0.json", questions.articles(4, seed, unanswerable=True))
    assert prepared(**names).info()["allow_no_answer"]
    questions.write_squad("SQUAD/train-v1.1.json", questions.articles(4))
    with pytest.raises(framework.ConfigError, match=r"matches train-v1.1.json, train-v2.0.json"):
        prepared(**names)


def test_long_questions_are_cut_and_counted(prepared):
    rows = [{"question": "is " * length, "context": CONTEXT, "answer": "Bob"} for length in (1, 2, 3, 5000)]
    Path("few.json").write_text(json.dumps(rows))
    builder = prepared(test="few.json")
    assert builder.split_shares()["test"] == {"cut_share": 0.25}
    assert builder.load("test")[3]["windows"][0]["token_numbers"][34] == 0  # It follows [CLS], 32 tokens and [SEP].
    Path("many.json").write_text(json.dumps(rows[2:]))
    with pytest.raises(framework.ConfigError, match=r"max_question_length.*50%.*cut at 32 tokens"):
        prepared(test="many.json").split_shares()
    assert prepared(QuestionAnswering(max_question_length=9), test="many.json").split_shares()["test"]
