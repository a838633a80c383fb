"""task=embedding beside sentence-transformers: embeddings from raw text, exports, losses, gradients and metrics."""

import json
import math
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from starlette.testclient import TestClient

import framework
from framework.cli import lockstep
from framework.inference.server.app import create_app
from framework.inference.server.limits import Limits
from framework.tasks.embedding import metrics
from tests.support import ranks, runs, text_pairs
from tests.support.multimodal import write_csv, write_json_lines

TEXTS = ["the cat sat", "The Cat RAN \u03a3", "", " ", "\u200b", "\U0001f469\u200d\U0001f467 [SEP] cafe\u0301 \u732b"]
TEXTS += [" the red dog\n", "the cat sat", "a dog ran far and fast " * 200]
UNTRAINED = ["optimizer.lr=0", "training.max_updates=1"]
ONE_STEP = [
    "optimizer=sgd",
    "optimizer.lr=0.0625",
    "optimizer.momentum=0",
    "optimizer.weight_decay=0",
    "scheduler=null",
]
ONE_STEP += ["training.max_updates=1", "training.clip_norm=null", "dataset.val_fraction=0", "dataset.test_fraction=0"]


def train(model, *words, rows=None, folder="run"):
    write_json_lines(f"{folder}.jsonl", rows or text_pairs.triplets(20))
    own = [f"model.name={model}", f"dataset.train={folder}.jsonl", f"env.save_dir={folder}", "loggers=null"]
    return framework.train(None, ["task=embedding", *own, *words])


def peer(name):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(name), device="cpu")


def save_sentence_model(model_type="bert"):
    """It has all that a model can ask for, with the older names of its pooling in another order than they count in."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    first = modules.Transformer(text_pairs.save_encoder("encoder", model_type))
    parts = [
        first,
        modules.Pooling(16, list(modules.Pooling.POOLING_MODES)),
        modules.Dense(96, 12),
        modules.Normalize(),
    ]
    parts.append(modules.Dense(12, 10, bias=False, activation_function=torch.nn.Identity()))
    prompts = {"query": "Query : ", "document": "the passage : ", "other": "far "}
    model = SentenceTransformer(modules=parts, prompts=prompts, default_prompt_name="other", truncate_dim=8)
    model.save("sentence", create_model_card=False)
    modes = ["lasttoken", "cls_token", "mean_tokens", "max_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens"]
    pooling = {f"pooling_mode_{mode}": True for mode in modes} | {"word_embedding_dimension": 16}
    Path("sentence/1_Pooling/config.json").write_text(json.dumps(pooling | {"include_prompt": False}))
    Path("sentence/sentence_bert_config.json").write_text('{"max_seq_length": 20, "do_lower_case": true}')
    return "sentence"


def assert_embeds_alike(run, theirs, texts=TEXTS):
    ours = framework.load_model(run)
    for name, encode in ((None, theirs.encode), ("query", theirs.encode_query), ("document", theirs.encode_document)):
        rows = ours.predict_batch([{"text": text, "prompt_name": name} for text in texts])
        np.testing.assert_allclose([row["embedding"] for row in rows], encode(texts), atol=1e-4, rtol=0)


@pytest.mark.hub
@pytest.mark.slow
def test_minilm_embeds_as_in_sentence_transformers():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    write_csv("texts.csv", [{"text": text} for text in TEXTS if text.strip()])
    framework.train(
        None,
        ["task=embedding", "dataset.train=null", "dataset.test=texts.csv", "run_type=predict", "env.save_dir=base"],
    )
    (file,) = Path("base").rglob("test.jsonl")
    theirs = peer(name)
    expected = theirs.encode([text for text in TEXTS if text.strip()])
    np.testing.assert_allclose([row["embedding"] for row in runs.json_lines(file)], expected, atol=1e-4, rtol=0)
    train(name, *UNTRAINED, rows=text_pairs.triplets(4))
    assert_embeds_alike("run", theirs)


@pytest.mark.parametrize("model_type", ["bert", pytest.param("t5", marks=pytest.mark.slow)])
def test_a_sentence_model_keeps_its_modules_and_prompts(model_type):
    train(name := save_sentence_model(model_type), *UNTRAINED)
    assert_embeds_alike("run", peer(name))
    assert lockstep.main(["export", "run", "--format", "transformers", "--to", "exported"]) == 0
    assert_embeds_alike("run", peer("exported"))


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["bert", "distilbert", "roberta", "mpnet", "llama"])
def test_a_plain_model_gets_the_pooling_of_sentence_transformers(model_type):
    sizes = {"hidden_dim": 16} if model_type == "distilbert" else {"pad_token_id": 0}
    train(name := text_pairs.save_encoder("encoder", model_type, **sizes), *UNTRAINED)
    theirs = peer(name)
    theirs.max_seq_length -= 2 * (model_type in ("roberta", "mpnet"))  # It would run past their last position.
    assert_embeds_alike("run", theirs)


@pytest.mark.parametrize("lora", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_trained_run_serves_every_command(lora, capsys, monkeypatch):
    words = ["training.max_updates=2", "optimizer.lr=0.005", *(["model.lora=true"] if lora else [])]
    result = train(name := save_sentence_model(), *words, "dataset.prompts.query='red : '")
    model, before = framework.load_model("run"), peer(name).encode("a cat")
    expected = model.predict(text="a cat")["embedding"]
    assert np.abs(before - expected).max() > 1e-2
    for format in ("transformers", "peft")[: 1 + lora]:
        assert lockstep.main(["export", "run", "--format", format, "--to", format]) == 0
        assert_embeds_alike("run", peer(format))

    def printed(*words):
        capsys.readouterr()
        assert lockstep.main(list(words)) == 0
        return capsys.readouterr().out

    monkeypatch.setattr(sys, "argv", ["example.py", "a cat"])
    runpy.run_path("transformers/example.py", run_name="__main__")
    assert json.loads(capsys.readouterr().out.splitlines()[-1]) == pytest.approx(expected, abs=1e-5)
    assert json.loads(printed("infer", "run", "--text", "a cat")) == {"embedding": pytest.approx(expected, abs=1e-5)}
    Path("lines.txt").write_bytes(b'\xef\xbb\xbfthe dog, "red"\r\n\r\na cat\r\n')
    rows = list(map(json.loads, printed("infer", "run", "--file", "lines.txt").splitlines()))
    assert [row["id"] for row in rows] == [0, 2]
    assert rows[1]["embedding"] == pytest.approx(expected, abs=1e-5)
    as_query = pytest.approx(model.predict(text="a cat", prompt_name="query")["embedding"], abs=1e-5)
    write_csv("queries.csv", [{"ID": "q", "Query": "a cat"}])
    assert json.loads(printed("infer", "run", "--file", "queries.csv")) == {"id": "q", "embedding": as_query}
    with TestClient(create_app(model, 4, Limits(), {})) as client:
        assert client.post("/predict", json={"text": "a cat", "prompt_name": "query"}).json()["embedding"] == as_query
        refused = client.post("/predict", json={"text": "a cat", "prompt_name": "querry"})
        assert refused.is_client_error
        assert "no prompt 'querry'" in refused.text
    assert "'red : " in printed("inspect", "config=run/config.yaml")
    assert framework.train("run/config.yaml", ["run_type=test"])["test"] == pytest.approx(result["test"])
    printed("report", "run")
    assert "best negative" in Path("run/report.html").read_text()


@pytest.mark.slow
def test_a_graph_embeds_as_predict_does():
    import onnxruntime
    import tokenizers

    train(text_pairs.save_encoder("encoder"), *UNTRAINED)
    assert lockstep.main(["export", "run", "--format", "onnx", "--to", "onnx"]) == 0
    tokens = tokenizers.Tokenizer.from_file("onnx/tokenizer.json").encode_batch(TEXTS)
    inputs = {"input_ids": np.array([own.ids for own in tokens])}
    inputs["text_mask"] = np.array([own.attention_mask for own in tokens], bool)
    (found,) = onnxruntime.InferenceSession("onnx/model.onnx").run(None, inputs)
    np.testing.assert_allclose(found, peer("encoder").encode(TEXTS), atol=1e-4)


@pytest.mark.parametrize(
    ("file", "change", "cause"),
    [
        ("modules.json", {"type": "sentence_transformers.models.LayerNorm"}, "the module LayerNorm in 4_Dense"),
        ("modules.json", {"type": "mine.Dense"}, "the module mine.Dense"),
        ("2_Dense/config.json", {"use_residual": True}, "the module Dense in 2_Dense"),
        ("sentence_bert_config.json", {"query_length": 5}, "the setting query_length"),
    ],
)
def test_what_cannot_be_reproduced_is_refused(file, change, cause):
    settings = json.loads((path := Path(save_sentence_model(), file)).read_text())
    (settings[-1] if isinstance(settings, list) else settings).update(change)
    path.write_text(json.dumps(settings))
    with pytest.raises(framework.ConfigError, match=rf"lacks {cause}.*model.layers=\[\]"):
        train("sentence")
    if "use_residual" in change:
        train("sentence", "model.layers=[]", *UNTRAINED, folder="bare")
        assert len(framework.load_model("bare").predict(text="a")["embedding"]) == 96


def test_a_static_embedding_is_refused_by_name():
    Path("static").mkdir()
    module = {
        "idx": 0,
        "name": "0",
        "path": "0_StaticEmbedding",
        "type": "sentence_transformers.models.StaticEmbedding",
    }
    Path("static/modules.json").write_text(json.dumps([module]))
    with pytest.raises(framework.ConfigError, match=r"lacks the modules \(StaticEmbedding\).*Name another model\.$"):
        train("static")


def peer_step(name, rows):
    """Return its loss, and the weights after one step of plain gradient descent."""
    from sentence_transformers.sentence_transformer import losses

    model, labels = peer(name), torch.tensor([row.get("score", 0.0) for row in rows])
    loss = (losses.CoSENTLoss if "score" in rows[0] else losses.MultipleNegativesRankingLoss)(model)
    value = loss([model.preprocess([row[key] for row in rows]) for key in rows[0] if key != "score"], labels)
    value.backward()
    trained = model[0].auto_model.named_parameters()
    return value.item(), {
        f"network.{key}": own.detach() - own.grad / 16 for key, own in trained if own.grad is not None
    }


def assert_steps_alike(folder, name, rows):
    loss, weights = peer_step(name, rows)
    assert [row["loss"] for row in runs.history(folder) if row["split"] == "train"] == [pytest.approx(loss, rel=1e-5)]
    assert runs.gap(folder, weights) < 1e-4 / 16


KINDS = {"pairs": text_pairs.triplets(11, 0), "triplets": text_pairs.triplets(11, 2), "scored": text_pairs.scored(11)}


@pytest.mark.parametrize("kind", KINDS)
def test_losses_and_gradients_are_those_of_sentence_transformers(kind):
    name = text_pairs.save_encoder("encoder")
    for folder, words in {"whole": [], "cut": ["training.micro_batch_size=4", "model.packed=false"]}.items():
        train(name, *ONE_STEP, *words, rows=KINDS[kind], folder=folder)
        assert_steps_alike(folder, name, KINDS[kind])


def with_duplicates():
    a, b, c, d, p, q, r, n = text_pairs.sentences(8)
    rows = [(a, p, [q, n]), (a, r, []), (b, p, [n]), (c, q, [a]), (d, c, [p, p])]
    return [{"query": query, "pos": [positive], "neg": negatives} for query, positive, negatives in rows]


def test_no_copy_of_a_right_answer_is_a_negative():
    rows, name = with_duplicates(), text_pairs.save_encoder("encoder")
    train(name, *ONE_STEP, "training.micro_batch_size=2", rows=rows)
    model, total = peer(name), 0
    passages = {text for row in rows for text in row["pos"] + row["neg"]}
    for row in rows:
        wrong = passages - {row["query"], *(other["pos"][0] for other in rows if other["query"] == row["query"])}
        vectors = model.encode([row["query"], *row["pos"], *wrong], normalize_embeddings=True, convert_to_tensor=True)
        total -= float((20 * vectors[1:] @ vectors[0]).log_softmax(0)[0])
    assert runs.history("run")[0]["loss"] == pytest.approx(total / len(rows), rel=1e-5)


@pytest.mark.ranks
@pytest.mark.slow
def test_two_ranks_with_several_micro_batches(tmp_path):
    name, jobs = text_pairs.save_encoder(tmp_path / "encoder"), {}
    kinds = KINDS | {"duplicates": with_duplicates()}
    for kind, rows in kinds.items():
        write_json_lines(f"{kind}.jsonl", rows)
        Path(f"{kind}.yaml").write_text("defaults: [{task: embedding}]\nloggers: null")
        words = [f"model.name={name}", f"dataset.train={kind}.jsonl", f"dataset.val={kind}.jsonl", *ONE_STEP]
        framework.train(f"{kind}.yaml", [*words, f"env.save_dir={kind}"])
        for size in (2, 8):  # With 8, a rank has one micro-batch, or none.
            jobs[f"{kind}-{size}"] = [f"config={kind}.yaml", *words, f"training.micro_batch_size={size}"]
            jobs[f"{kind}-{size}"] += ["training.batch_size=11"]
    for job, outcomes in ranks.run_jobs(tmp_path, 2, jobs, deadline=120).items():
        ranks.assert_finished(outcomes)
        kind = job.partition("-")[0]
        if kind in KINDS:
            assert_steps_alike(job, name, KINDS[kind])
        assert runs.gap(job, kind) < 1e-4 / 16
        assert outcomes[0]["result"]["val"] == pytest.approx(runs.result(kind)["val"], rel=1e-3)


def test_only_a_model_that_runs_its_texts_in_groups_refuses_sharded_layers():
    def calls_vary(model_type, packed):
        return framework.models.TextEmbedder(text_pairs.save_encoder(model_type, model_type), packed=packed).calls_vary

    assert [calls_vary("bert", True), calls_vary("mpnet", True), calls_vary("mpnet", False)] == [False, True, False]


def test_metrics_are_those_of_sentence_transformers(monkeypatch):
    from sentence_transformers.sentence_transformer import evaluation

    monkeypatch.setattr(metrics, "_SCORES_AT_ONCE", 200)
    name, scored, rows = text_pairs.save_encoder("encoder"), text_pairs.scored(30, 1), text_pairs.triplets(30, seed=2)
    rows += [row | {"positive": other["positive"]} for row, other in zip(rows[:9], rows[3:], strict=False)] + rows[:2]
    write_csv("scored.csv", [row | {"score": 1000 * row["score"] - 7} for row in scored])
    write_csv("search.csv", rows)
    files = ["dataset.train=null", "dataset.val=scored.csv", "dataset.test=search.csv", "training.batch_size=7"]
    ours = {split: train(name, *files, f"run_type={split}", folder=split)[split] for split in ("val", "test")}
    similarity = evaluation.EmbeddingSimilarityEvaluator(*zip(*(row.values() for row in scored), strict=True))
    assert ours["val"].keys() == {"loss", "spearman", "num_samples"}
    assert ours["val"]["spearman"] == pytest.approx(similarity(peer(name))["spearman_cosine"])
    right = {row["anchor"]: {own["positive"] for own in rows if own["anchor"] == row["anchor"]} for row in rows}
    corpus = {row[key]: row[key] for row in rows for key in ("positive", "negative_1")}
    search = evaluation.InformationRetrievalEvaluator({text: text for text in right}, corpus, right, mrr_at_k=[60])
    theirs = search(peer(name))
    assert "spearman" not in ours["test"]
    assert ours["test"]["mrr"] == pytest.approx(theirs["cosine_mrr@60"])
    for k in (1, 5, 10):
        assert ours["test"][f"recall/at_{k}"] == pytest.approx(theirs[f"cosine_recall@{k}"])


def test_a_model_that_gives_every_text_one_vector_finds_nothing():
    metric = framework.metrics.RetrievalMRR()
    metric.update((torch.ones(4, 3), torch.ones(4, 1, 3)), {"text_ids": torch.arange(1, 9).view(4, 2)})
    assert metric.compute() == 1 / 4


def test_the_loss_of_scored_pairs_keeps_no_table_of_all_pairs():
    cosines, sizes = torch.rand(2000, 1, requires_grad=True), []
    batch = {"targets": {"text_ids": torch.ones(2000, 2, dtype=torch.long), "scores": torch.rand(2000)}}
    with torch.autograd.graph.saved_tensors_hooks(lambda own: sizes.append(own.numel()) or own, lambda own: own):
        loss = framework.losses.EmbeddingLoss()({"similarities": cosines}, batch)
    assert math.isfinite(loss.item())
    assert max(sizes) < 10_000


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
def test_a_gpu_takes_the_step_of_sentence_transformers(kind):
    name = text_pairs.save_encoder("encoder")
    train(
        name, *ONE_STEP, *runs.FULL_PRECISION, "training.device=cuda", "training.micro_batch_size=4", rows=KINDS[kind]
    )
    assert runs.gap("run", peer_step(name, KINDS[kind])[1]) < 1e-4
