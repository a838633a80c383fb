"""Models, optimizers, callbacks and metrics that are refused before training, or need care."""

import json
from pathlib import Path

import pytest
import torch
import torchmetrics
from torch.testing import assert_close

import framework
from framework.data.processors.text import TextProcessor
from framework.errors import ConfigError
from framework.metrics.adapter import MetricAdapter
from framework.tasks.classification.task import Classification
from tests.comparison.cases import write_config
from tests.support import runs
from tests.support.multimodal import write_json_lines

TEXTS = ["a red kite", "the kite is blue", "red is the small kite", "blue"]
SIZES = "hidden_size:16,intermediate_size:16,num_hidden_layers:1,num_attention_heads:2,initializer_range:0.3"


def train(kind, *words):
    return runs.train("run", *words, config=write_config(kind, Path.cwd()))


@pytest.mark.parametrize(
    ("kind", "words", "remedy"),
    [
        ("batch_norm", ["training.batch_size=19"], "last batch has 1. Set training.drop_last=true"),
        ("batch_norm", ["training.micro_batch_size=7"], "training.micro_batch_size"),
        ("linear", ["training.batch_size=21", "training.drop_last=true"], "leave nothing of 20 samples"),
        ("linear", ["optimizer._target_=torch.optim.Muon"], r"(?s)0.bias.*optimizers.muon.modules=\[0.weight,2.weight"),
        ("sparse", ["optimizer=adamw"], r"optimizers.sparseadam.modules=\[words.weight"),
        ("LBFGS", ["training.precision=fp16"], "needs a closure"),
        ("linear", ["callbacks.stop._target_=lab.parts.Misspelt"], "on_epoch_begin.*Did you mean 'on_epoch_"),
    ],
)
def test_refusals_come_before_the_first_update(kind, words, remedy):
    with pytest.raises(ConfigError, match=remedy):
        train(kind, *words)
    assert not list(Path("run").glob("checkpoints/*"))


def test_the_remedies_work():
    train("batch_norm", "training.batch_size=19", "training.drop_last=true")
    assert runs.status("run")["update"] == 3
    muon = ["optimizers.muon._target_=torch.optim.Muon", "optimizers.muon.modules=[0.weight,2.weight]"]
    assert train("linear", "optimizer=adamw", *muon, "checkpoint.resume=false")["val"]["loss"] < 2
    assert train("convolution", "training.batch_size=19", "checkpoint.resume=false")


def test_a_dataset_with_a_generator_of_its_own_is_named(capsys):
    runs.train("run", "dataset.flaw=unseeded", "training.max_updates=1")
    assert "Sample 0 of the train split differs between two readings" in capsys.readouterr().err


def test_a_file_that_was_opened_for_a_check_does_not_reach_spawned_workers():
    from tests.comparison.cases import assert_agrees, kinds

    kinds.write_files(".")
    train("lazyfile", "training.num_workers=1", "training.worker_start_method=spawn", "training.evaluation_interval=3")
    assert_agrees("lazyfile", Path.cwd(), Path("run"), averaged=False)


def transformers_run(*words, name="run"):
    write_json_lines("rows.jsonl", [{"text": text, "label": "red" in text} for text in TEXTS])
    data = ["dataset=annotations", "dataset.train=rows.jsonl", "dataset.val=rows.jsonl", "model=transformers"]
    return framework.train(None, [*data, "optimizer.lr=0", "training.max_updates=1", f"env.save_dir={name}", *words])


@pytest.mark.parametrize(
    "config",
    [
        f"model_type:llama,{SIZES},num_key_value_heads:2,head_dim:8",
        f"model_type:bert,{SIZES}",
        "model_type:gpt2,n_embd:16,n_layer:2,n_head:2,initializer_range:0.3",
    ],
)
def test_meta_init_fills_a_model_as_transformers_does(config):
    words = ["model.name=null", f"model.config={{{config}}}"]
    result = transformers_run(*words, "training.meta_init=true")
    usual = runs.weights(transformers_run(*words, name="usual").save_dir)
    for name, tensor in runs.weights("run").items():
        if tensor.numel() > 200 or usual[name].std() == 0:
            assert_close(tensor.std(), usual[name].std(), rtol=0.25, atol=0, msg=name)
    model = framework.load_model("run")  # It is built as usual, with the buffers that are not saved.
    scores = torch.tensor([row["scores"] for row in model.predict_batch([{"text": text} for text in TEXTS])])
    loss = torch.nn.functional.cross_entropy(scores, torch.tensor([1, 0, 1, 0]))
    assert result["val"]["loss"] == pytest.approx(loss.item(), abs=1e-5)


def save_checkpoint(network):
    import tokenizers
    import transformers

    words = ["<pad>", "<unk>", *sorted({word for text in TEXTS for word in text.split()})]
    splitter = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "<unk>"))
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=splitter, pad_token="<pad>", unk_token="<unk>")
    for part in (network, tokenizer):
        part.save_pretrained("saved")
    return tokenizer


def test_xlnet_is_padded_on_the_left_and_meta_init_does_not_lose_its_weights():
    import transformers

    config = transformers.XLNetConfig(vocab_size=16, d_model=16, n_layer=1, n_head=2, d_inner=16, initializer_range=0.3)
    tokenizer = save_checkpoint(network := transformers.XLNetForSequenceClassification(config).eval())
    rows = framework.load_model(transformers_run("model.name=saved").save_dir).predict_batch(
        [{"text": t} for t in TEXTS]
    )
    expected = torch.cat([network(**tokenizer(text, return_tensors="pt")).logits for text in TEXTS])
    assert_close(torch.tensor([row["scores"] for row in rows]), expected, atol=1e-5, rtol=0)
    with pytest.raises(ConfigError, match=r"training\.meta_init: would lose the pretrained weights"):
        transformers_run("model.name=saved", "training.meta_init=true", name="meta")


def test_a_constructor_that_loads_weights_refuses_meta_init():
    with pytest.raises(ConfigError, match="would lose the pretrained weights"):
        runs.train("run", "model._target_=lab.parts.Loading", "training.meta_init=true")


def test_a_vision_model_without_its_processors_file_says_so(monkeypatch, caplog):
    import transformers

    from framework.models.pretrained.images import of_transformers

    (config := transformers.ViTConfig()).save_pretrained("saved")
    assert of_transformers("saved", config) == {"mean": [0.5] * 3, "std": [0.5] * 3}
    assert "gives no preprocessor_config.json" in caplog.text
    monkeypatch.setattr("os.path.isdir", lambda _: False)  # As a name on the hub.
    monkeypatch.setattr("transformers.AutoImageProcessor.from_pretrained", lambda *_, **__: open("unreachable"))  # noqa: SIM115
    with pytest.raises(ValueError, match=r"Set image_processor\.mean"):
        framework.data.ImageProcessor().configure(of_transformers("saved", config))


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        ("model.inputs={text_msk:attention_mask}", "the batch has no 'text_msk'. Did you mean 'text_mask'"),
        ("model.inputs={text_mask:attention_msk}", "takes no 'attention_msk'. Did you mean 'attention_mask'"),
        ("model.outputs={logit:extra}", "gives no 'logit'. Did you mean 'logits'"),
    ],
)
def test_unknown_inputs_and_outputs_are_refused(words, advice):
    with pytest.raises(ConfigError, match=advice):
        transformers_run("model.name=null", f"model.config={{model_type:bert,{SIZES}}}", words)


def test_padding_survives_an_export():
    (process := TextProcessor(words=["a"])).configure({"padding": "full", "max_length": 5})
    again = TextProcessor(**json.loads(json.dumps(process.export_arguments())))
    assert again.collate([again("a")])["input_ids"].tolist() == [[2, 4, 0, 0, 0]]


@pytest.mark.parametrize("average", ["macro", "micro", "weighted", "none"])
@pytest.mark.parametrize("options", [{}, {"ignore_index": 1}, {"top_k": 2}], ids=str)
@pytest.mark.parametrize("kind", ["F1Score", "Precision", "Specificity", "Accuracy"])
def test_merged_counts_equal_the_librarys_metric(kind, options, average):
    generator = torch.Generator().manual_seed(0)
    scores, targets = torch.randn(50, 7, generator=generator), torch.randint(5, (50,), generator=generator)
    ours, theirs = (getattr(torchmetrics, kind)("multiclass", num_classes=7, average=average, **options) for _ in "ab")
    adapter = MetricAdapter(ours)
    for pair in zip(scores.split(8), targets.split(8), strict=True):
        adapter.merge(adapter.state(*pair))
    assert adapter.compute("it")["it"] == theirs(scores, targets).tolist()


def test_a_state_holds_no_scores_and_a_subclass_with_more_is_fed_as_before():
    scores, targets = torch.randn(4, 25_000), torch.arange(4)
    adapter = MetricAdapter(torchmetrics.F1Score("multiclass", num_classes=25_000, average="macro"))
    assert [part.shape for part in adapter.state(scores, targets)[0]] == [(4,), (4,)]
    assert MetricAdapter(framework.metrics.Accuracy()).state(scores, targets)[1] == 4

    class Counting(framework.metrics.Accuracy):
        def update(self, scores, targets):
            self.seen = len(targets)

    (adapter := MetricAdapter(Counting())).merge(adapter.state(scores, targets))
    assert adapter.metric.seen == 4


def test_confusions_among_many_classes_stay_few_and_exact():
    diagnostics = Classification({}).tally()
    for first in range(0, 150_000, 1000):
        diagnostics.merge([(0, 1), (1, 1)] * 9 + [(2 + n % 25_000, n // 25_000) for n in range(first, first + 1000)])
    assert len(diagnostics.confusion) < 10_000
    assert diagnostics.confusion[0, 1] == diagnostics.totals[0] == 9 * 150


@pytest.mark.parametrize(
    ("metric", "remedy"),
    [("metrics=roc_auc", "thresholds=100"), ("metrics.kappa={_target_:torchmetrics.CohenKappa,task:multiclass}", "f1")],
)
def test_metrics_that_would_outgrow_memory_are_refused(metric, remedy):
    with pytest.raises(ConfigError, match=remedy):
        runs.train("run", "dataset._target_=lab.parts.ManyClasses", metric)
