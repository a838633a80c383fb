"""The files of task=token_classification as people have them, their tags, and the metric beside seqeval."""

import json
import random
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from framework.data.checks.problems import Origin, Problems
from framework.data.formats.layout import Layout
from framework.errors import DataError
from framework.metrics import EntityScore
from framework.tasks.token_classification.data.reader import Reader
from tests.support import tagged

TOKENS = ["#", "Anna", "Berg", "met", "Bert", "Carla", "in", "Oslo", '"']
TEXT = " ".join(TOKENS)
SPANS = [[2, 11, "PER"], [16, 20, "PER"], [21, 26, "PER"], [30, 34, "LOC"]]
BIO = ["O", "B-PER", "I-PER", "O", "B-PER", "B-PER", "O", "B-LOC", "O"]
NAMES = ["O", "B-PER", "I-PER", "B-LOC"]
NUMBERS = [NAMES.index(tag) for tag in BIO]


def read(name, content, **options):
    if content is not None:
        Path(name).write_bytes(content.encode())
    problems = Problems("the rows")
    rows = [row for _, row in Reader(Path(name), **options).samples(Layout(Origin(name)), problems)]
    problems.raise_if_any(None)
    return rows


def spans_in(rows):
    return [(row["text"], [list(own.values()) for own in row["entities"]]) for row in rows]


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def lines(form, tags=BIO, before="", between="\n"):
    rows = enumerate(zip(TOKENS, tags, strict=True), 1)
    sentence = "".join(form.format(number=number, token=token, tag=tag) + "\n" for number, (token, tag) in rows)
    return between.join([before + sentence] * 2)


def twice(row):
    return tagged.json_lines([row] * 2)


def objects(start="start", end="end"):
    return [{start: first, end: last, "label": label} for first, last, label in SPANS]


STUDIO = [{"start": start, "end": end, "text": TEXT[start:end], "labels": [label]} for start, end, label in SPANS]
FILES = {
    "tabs.conll": lines("{token}\t{tag}", between="\t\n"),
    "spaces.txt": lines("{token}   {tag} ", between=" \n\n\n"),
    "windows.tsv": "\ufeff" + lines("{token}\t{tag}").replace("\n", "\r\n").rstrip(),
    "eng.train": lines("{token} NNP I-NP {tag}", before="-DOCSTART- -X- -X- O\n\n"),
    "header.tsv": "Word\tTag\n" + lines("{token}\t{tag}"),
    "semicolons.txt": lines("{token};{tag}", between=";\n").replace('"', '""""'),
    "quoted.tsv": lines('"{token}"\t"{tag}"').replace('"""', '""""'),
    "tag_first.bio": lines("{tag}\t{token}"),
    "germeval.tsv": lines("{number}\t{token}\t{tag}\tO", before="#\tsource\t[2009]\n"),
    "commented.conll": lines("{token} _ _ {tag}", before="# id 7\tdomain=en\n"),
    "iob1.conll": lines("{token} {tag}", ["O", "I-PER", "I-PER", "O", "I-PER", "B-PER", "O", "I-LOC", "O"]),
    "bioes.conll": lines("{token} {tag}", ["O", "B-PER", "E-PER", "O", "S-PER", "S-PER", "O", "S-LOC", "O"]),
    "bilou.conll": lines("{token} {tag}", ["o", "b-PER", "l-PER", "o", "u-PER", "u-PER", "o", "u-LOC", "o"]),
    "a_row_a_token.csv": "Sentence #,Word,Tag\n"
    + lines("{number},{token},{tag}", between="").replace('"', '""""').replace("1,#", "first,#", 1),
    "tokens.jsonl": twice({"tokens": TOKENS, "ner_tags": BIO, "pos_tags": [1] * 9}),
    "lists.csv": "tokens,tags\n" + '"{}","{}"\n'.format(str(TOKENS).replace('"', '""'), BIO) * 2,
    "spaced.csv": "text,labels\n" + '"{}",{}\n'.format(TEXT.replace('"', '""'), " ".join(BIO)) * 2,
    "text_as_list.jsonl": twice({"text": TOKENS, "tags": BIO}),
    "with_a_category.jsonl": twice({"text": TEXT, "label": ["news"], "entities": SPANS}),
    "doccano.jsonl": twice({"text": TEXT, "label": SPANS[::-1]}),
    "relations.jsonl": twice({"text": TEXT, "entities": objects("start_offset", "end_offset"), "relations": []}),
    "spacy.jsonl": twice({"text": TEXT, "ents": objects(), "spans": {}, "tokens": [{"id": 0, "start": 0, "end": 1}]}),
    "spacy.json": json.dumps([[TEXT, {"entities": SPANS}]] * 2),
    "studio.json": json.dumps(
        [{"data": {"text": TEXT}, "annotations": [{"result": [{"value": own} for own in STUDIO]}]}] * 2
    ),
    "studio.csv": "text,label\n"
    + '"{}","{}"\n'.format(*(own.replace('"', '""') for own in (TEXT, json.dumps(STUDIO)))) * 2,
    "spaces_marked.jsonl": twice({"text": TEXT, "spans": [[1, 12, "PER"], *SPANS[1:]]}),
}
for _number in range(2, 10):  # Only a sentence's first row names it.
    FILES["a_row_a_token.csv"] = FILES["a_row_a_token.csv"].replace(f"\n{_number},", "\n,")


def test_each_layout_gives_the_same_entities():
    for name, content in FILES.items():
        assert spans_in(read(name, content)) == [(TEXT, SPANS)] * 2, name
        assert [row["text"] for row in read(name, content, wants_entities=False)] == [TEXT] * 2, name


def test_whole_numbers_take_their_names_from_the_file_or_the_config():
    features = {"ner_tags": {"feature": {"names": NAMES, "_type": "ClassLabel"}, "_type": "Sequence"}}
    table = pa.table({"tokens": [TOKENS], "ner_tags": [NUMBERS]})
    pq.write_table(
        table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})}), "a.parquet"
    )
    assert spans_in(read("a.parquet", None)) == [(TEXT, SPANS)]
    content = twice({"tokens": TOKENS, "ner_tags": NUMBERS})
    assert spans_in(read("a.jsonl", content, tag_names=NAMES)) == [(TEXT, SPANS)] * 2
    with pytest.raises(DataError, match=r"a\.jsonl:1: '0' is no tag\. Name the numbers in dataset\.tag_names"):
        read("a.jsonl", content)


def test_tags_without_a_prefix_and_columns_by_number():
    assert spans_in(read("io.txt", "Anna PER\nBerg PER\nleft O\n")) == [("Anna Berg left", [[0, 9, "PER"]])]
    assert spans_in(read("bare.txt", "a B\nb I\nc B\n")) == [("a b c", [[0, 3, "entity"], [4, 5, "entity"]])]
    content = "# text = du vin\n1-2\tdu\t_\t_\n1\tde\tde\tX\n2\tle\tle\tX\n3\tvin\tvin\tNOUN\n"
    assert spans_in(read("a.conllu", content, names={"tags": 4})) == [
        ("de le vin", [[0, 2, "X"], [3, 5, "X"], [6, 9, "NOUN"]])
    ]
    with pytest.raises(DataError, match=r"dataset\.columns\.tags=4"):
        read("a.conllu", content)


def test_a_comment_of_conllu_may_have_as_many_words_as_a_token_has_columns():
    content = "# text = I\n# text_de = Das bin ich\n1\tI\tI\tPRON\n\n"
    assert spans_in(read("a.conllu", content * 2, names={"tags": 4})) == [("I", [[0, 1, "PRON"]])] * 2
    assert [row["tokens"] for row in read("a.conllu", None, wants_entities=False)] == [["I"]] * 2


def test_whole_texts_are_not_taken_for_tokens():
    for content in (
        "Anna Berg went to Oslo.\n",
        "Anna went home\nBert stayed here\n\n",
        "王伟去了北京。\n李明在上海。\n",
    ):
        with pytest.raises(DataError, match="Whole texts belong in JSONL"):
            read("a.txt", content, wants_entities=False)
    for content in (
        "王伟\n北京\n。\n",
        "王伟 NR x\n北京 NR x\n。 PU x\n\n去 VV x\n",
        "王伟\tNR\tx\n北京\tNR\tx\n。\tPU\tx\n",
    ):
        assert read("a.txt", content, wants_entities=False)[0]["tokens"] == ["王伟", "北京", "。"]


def test_offsets_of_chinese_of_an_own_text_and_of_javascript():
    assert spans_in(read("zh.txt", "我 O\n  O\n在 O\n北 B-LOC\n京 I-LOC\n")) == [("我  在北京", [[4, 6, "LOC"]])]
    row = {"text": "Hi,  Anna!", "tokens": ["Hi", ",", "Anna", "!"], "tags": ["O", "O", "B-PER", "O"]}
    assert spans_in(read("own.jsonl", json.dumps(row))) == [("Hi,  Anna!", [[5, 9, "PER"]])]
    row = {"text": "😀 Anna", "label": [{"start": 3, "end": 7, "text": "Anna", "labels": ["PER"]}]}
    assert spans_in(read("js.jsonl", tagged.json_lines([{"text": "Hi"}, row]))) == [
        ("Hi", []),
        ("😀 Anna", [[2, 6, "PER"]]),
    ]


def test_all_faults_are_reported_together_by_line():
    with pytest.raises(DataError) as caught:
        read("a.conll", "a O\nb X-PER\n\nc B-PER\nd E-PER\ne\n\nf O\ng E-PER\n\nh B-PER\ni O\n\nj B-\n")
    faults = [
        "2: 'X-PER' is no tag",
        "6: it has 1, and most have 2",
        "9: E-PER continues",
        "11: B-PER ends",
        "14: 'B-' is no",
    ]
    assert [fault for fault in faults if f"a.conll:{fault}" not in str(caught.value)] == []
    rows = {
        "it has 2 tokens and 1 tags": {"tokens": ["a", "b"], "tags": ["O"]},
        "it has 1 tokens and 0 tags": {"text": "a", "tokens": ["a"], "tags": []},
        "its spans 'ab' (0 to 2, X) and 'bc' (1 to 3, Y) overlap": {"text": "abc", "spans": [[0, 2, "X"], [1, 3, "Y"]]},
        "its span from 1 to 4 is no part": {"text": "abc", "spans": [[1, 4, "X"]]},
        "its span from 0 to 1 is 'a', and not 'b'": {
            "text": "ab",
            "spans": [{"start": 0, "end": 1, "label": "X", "text": "b"}],
        },
        "it has body": {"body": "abc"},
    }
    with pytest.raises(DataError) as caught:
        read("a.jsonl", tagged.json_lines(rows.values()))
    assert [fault for line, fault in enumerate(rows, 1) if f"a.jsonl:{line}: {fault}" not in str(caught.value)] == []


@pytest.mark.parametrize("prefixes", ["BI", "I", "IE", "BIS"])
def test_the_scores_equal_seqevals_on_random_tags(prefixes):
    from seqeval.metrics.sequence_labeling import precision_recall_fscore_support

    draw, tags = random.Random(0), ["O", *(f"{prefix}-{label}" for prefix in prefixes for label in ("a", "b-c"))]
    for _ in range(10):
        true = [draw.choices(tags, k=draw.randint(1, 12)) for _ in range(20)]
        predicted = [[tag if draw.random() < 0.8 else draw.choice(tags) for tag in own] for own in true]
        found = [
            [row["entities"] for row in read("a.conll", tagged.conll((["w"] * len(own), own) for own in side))]
            for side in (predicted, true)
        ]
        metrics = [*map(EntityScore, ("precision", "recall", "f1")), EntityScore(per_class=True)]
        for metric in metrics:
            for rows in (slice(7), slice(7, None)):
                (part := EntityScore()).update(found[0][rows], found[1][rows])
                metric.merge(part.state())
        *overall, by_label = (own.compute() for own in metrics)
        assert overall == pytest.approx(precision_recall_fscore_support(true, predicted, average="micro")[:3])
        assert list(by_label.values()) == pytest.approx(precision_recall_fscore_support(true, predicted)[2].tolist())
