"""A setting means what it means in torch, torchmetrics and Hydra, and `auto` becomes a sound value."""

import json
from pathlib import Path

import pytest
import torch
import yaml
from torch import nn

import framework
from tests.support import runs

LINEAR = {"_target_": "torch.nn.Linear", "in_features": 8, "out_features": 4}
STEP_LR = {"_target_": "torch.optim.lr_scheduler.StepLR", "step_size": 2}
DIGITS = ["dataset=digits", "model=mlp", "loggers=null"]


def own(component, **arguments):
    return {"_target_": f"{component.__module__}.{component.__name__}", **arguments}


def train(data, model, settings=(), folder="run", **groups):
    """With one torch dataset as `train` and `val`."""
    config = {"dataset": {"_target_": "framework.data.Splits", "train": data, "val": data}, "model": model}
    config |= {"training": {"max_epochs": 1, "log_interval": 1, "device": "cpu"}, "loggers": {"tensorboard": None}}
    return framework.train(config, {"env.save_dir": folder, **groups, **dict(settings)})


def rates(folder="run"):
    return [row["lr"] for row in runs.history(folder) if "lr" in row]


def saved(folder="run"):
    return yaml.safe_load(Path(folder, "config.yaml").read_text())


class Points(torch.utils.data.TensorDataset):
    """Eight updates an epoch."""

    def __init__(self):
        points = torch.randn(256, 8, generator=torch.Generator().manual_seed(0))
        super().__init__(points, points[:, :4].argmax(1))


def test_a_new_class_of_optimizer_keeps_the_rate():
    words = ["optimizer._target_=torch.optim.RMSprop", "scheduler=null", "training.max_updates=1", "env.save_dir=run"]
    framework.train("digits", [*words, "training.log_interval=1", "loggers=null"])
    assert rates() == [5e-3]


def test_a_scheduler_of_torch_has_to_say_what_it_counts():
    settings = {"scheduler": STEP_LR, "optimizer.lr": 0.1, "training.max_epochs": 3}
    with pytest.raises(framework.ConfigError, match=r"scheduler\.interval=epoch"):
        train(own(Points), LINEAR, settings)
    train(own(Points), LINEAR, settings | {"scheduler.interval": "epoch"})
    assert rates() == pytest.approx([0.1] * 16 + [0.01] * 8)


def test_the_scheduler_of_weight_averaging_has_to_say_it_too():
    with pytest.raises(framework.ConfigError, match=r"scheduler\.interval=epoch"):
        train(own(Points), LINEAR, {"scheduler": {"_target_": "torch.optim.swa_utils.SWALR", "swa_lr": 0.01}})


def test_a_warm_up_by_epochs_is_a_share_of_the_epochs():
    train(own(Points), LINEAR, {"training.max_epochs": 2, "scheduler.interval": "epoch"}, scheduler="warmup_linear")
    assert (saved()["scheduler"]["warmup_updates"], rates()[0]) == (1, 1e-3)


@pytest.mark.parametrize("scheduler", ["warmup_cosine", "warmup_linear"])
def test_the_warm_up_is_a_tenth_of_a_short_run_and_stays_so(scheduler):
    train(own(Points), LINEAR, {"training.max_epochs": 4}, scheduler=scheduler)
    assert rates()[:4] == pytest.approx([2.5e-4, 5e-4, 7.5e-4, 1e-3])
    train(own(Points), LINEAR, {"training.max_epochs": 6}, scheduler=scheduler)
    assert (saved()["scheduler"]["warmup_updates"], saved()["optimizer"]["lr"]) == (4, 1e-3)


class SetsRate:
    def on_epoch_start(self, run):
        run.optimizer.param_groups[0]["lr"] = [0.1, 0.0, 0.02][run.epoch]


def test_the_rate_that_a_hook_sets_holds_also_across_a_resume():
    for updates in (12, 19, 24):
        settings = {"callbacks.it": own(SetsRate), "training.max_epochs": None, "training.max_updates": updates}
        train(own(Points), LINEAR, settings | {"scheduler.total_updates": 24}, scheduler="constant")
    assert rates() == [0.1] * 8 + [0] * 8 + [0.02] * 8


class Unsaid:
    def reset(self):
        pass

    def update(self, scores, targets):
        pass

    def compute(self):
        return 1.0


def test_a_plateau_on_a_metric_of_unknown_direction_is_refused():
    settings = {"metrics.odd": own(Unsaid), "scheduler.metric": "odd"}
    with pytest.raises(framework.ConfigError, match=r"scheduler\.mode: 'odd' does not say which way is better"):
        train(own(Points), LINEAR, settings, scheduler="plateau")
    train(own(Points), LINEAR, settings | {"scheduler.mode": "max"}, scheduler="plateau")


def test_the_average_forgets_its_random_start():
    words = [*DIGITS, "training.max_updates=100", "training.evaluation_interval=1000", "optimizer.lr=5e-3"]
    plain = framework.train(None, words)["test"]["loss"]
    averaged = framework.train(None, [*words, "callbacks.ema._target_=framework.training.EMA"])["test"]["loss"]
    assert averaged < 1.25 * plain < 1


class Rewards(torch.utils.data.StackDataset):
    def __init__(self):
        super().__init__(reward=torch.tensor([0.0] * 30 + [1.0] * 10), targets=torch.tensor([0] * 30 + [1] * 10))


class Rewarded(nn.Linear):
    def __init__(self):
        super().__init__(1, 2)

    def forward(self, batch):
        reward = batch["reward"]
        return {"scores": super().forward(reward[:, None]), "reward": reward, "mean": reward.mean()}


@pytest.mark.parametrize(
    ("metric", "key", "expected"),
    [("MeanMetric", "reward", 0.25), ("MeanMetric", "mean", 0.25), ("SumMetric", "reward", 10)],
)
def test_aggregations_get_no_labels(metric, key, expected):
    settings = {"metrics.it": {"_target_": f"torchmetrics.{metric}", "output_key": key}}
    assert train(own(Rewards), own(Rewarded), settings)["val"]["it"] == pytest.approx(expected)


class Masks(torch.utils.data.TensorDataset):
    """Each input is its own mask, one-hot on axis 1."""

    def __init__(self, kinds, shape, void=False):
        masks = torch.randint(kinds, (64, *shape), generator=torch.Generator().manual_seed(0))
        inputs = nn.functional.one_hot(masks).movedim(-1, 1).float()
        super().__init__(inputs, masks.index_fill(1, torch.tensor([0]), 255) if void else masks)


def convolution(kinds, dimensions):
    return {"_target_": f"torch.nn.Conv{dimensions}d", "in_channels": kinds, "out_channels": kinds, "kernel_size": 1}


LEARN = {"optimizer.lr": 0.1, "training.max_epochs": 10, "training.evaluation_interval": 100}


@pytest.mark.parametrize(("kinds", "shape"), [(8, [8, 8]), (3, [8, 8]), (3, [8])])
def test_scores_of_a_convolution_have_their_classes_on_axis_1(kinds, shape):
    result = train(own(Masks, kinds=kinds, shape=shape), convolution(kinds, len(shape)), LEARN)
    inputs, masks = Masks(kinds, shape).tensors
    loss = nn.functional.cross_entropy(framework.load_model("run", trust=True).module(inputs), masks)
    assert (result["val"]["accuracy"], result["val"]["loss"]) == (1, pytest.approx(loss.item(), abs=1e-5))


def test_a_sequence_as_long_as_its_classes_needs_class_dim_once():
    data, model = own(Masks, kinds=4, shape=[4]), convolution(4, 1)
    with pytest.raises(framework.ConfigError, match="Set class_dim to 1 or -1"):
        train(data, model, LEARN)
    assert train(data, model, LEARN | {"losses.cross_entropy.class_dim": 1})["val"]["accuracy"] == 1


def test_accuracy_ignores_what_the_default_loss_ignores():
    model = {"_target_": "torch.nn.Linear", "in_features": 3, "out_features": 3}
    settings = LEARN | {"losses.cross_entropy.ignore_index": 255}
    assert train(own(Tags), model, settings)["val"]["accuracy"] == 1


class Tags(torch.utils.data.TensorDataset):
    def __init__(self):
        inputs, tags = Masks(3, [5], void=True).tensors
        super().__init__(inputs.mT, tags)


SEEN = []


class Looks:
    def after_evaluation(self, run, split, values):
        points, classes = Points().tensors
        SEEN.append(
            (values["loss"], nn.functional.cross_entropy(run.model(points), classes).item(), run.model.training)
        )


class Shrinks:
    @torch.no_grad()
    def after_evaluation(self, run, split, values):
        run.model.weight.mul_(0.5)


AVERAGED = {"callbacks.ema": {"_target_": "framework.training.EMA", "decay": 0.9}, "optimizer.lr": 0.05}


def test_after_evaluation_sees_the_model_that_was_scored():
    SEEN.clear()
    settings = {"callbacks.look": own(Looks), "training.max_epochs": 2, "training.evaluation_interval": 6}
    train(own(Points), LINEAR, AVERAGED | settings)
    reported, seen, modes = zip(*SEEN, strict=True)
    assert (seen, modes) == (pytest.approx(reported, abs=1e-5), (False,) * 3)


def test_a_write_to_the_averaged_weights_is_not_lost_in_silence():
    with pytest.raises(framework.ConfigError, match="after_evaluation wrote to weight"):
        train(own(Points), LINEAR, AVERAGED | {"callbacks.it": own(Shrinks)})


class Pairs(torch.utils.data.StackDataset):
    def __init__(self, group):
        first, noise = torch.randn(2, 32, 4, generator=torch.Generator().manual_seed(0))
        super().__init__(first=first, second=first + 0.5 * noise, **{group: torch.arange(32)})


class Embedder(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)

    def forward(self, batch):
        return {"a": super().forward(batch["first"]), "b": super().forward(batch["second"])}


@pytest.mark.parametrize(("group", "keys"), [("id", {}), ("image_id", {"metrics.recall.output_key": ["a", "b"]})])
def test_recall_ranks_the_pairs_that_the_config_names(group, keys):
    settings = {"losses.contrastive.image_key": "a", "losses.contrastive.text_key": "b", **keys}
    result = train(own(Pairs, group=group), own(Embedder), settings, objective="contrastive")
    outputs = framework.load_model("run", trust=True).module(Pairs("id").datasets)
    a, b = (nn.functional.normalize(outputs[key]) for key in "ab")
    expected = ((b @ a.T).argmax(1) == torch.arange(32)).float().mean().item()
    assert result["val"]["recall/text_to_image@1"] == pytest.approx(expected)


class FromLightning(nn.Linear):
    def training_step(self, batch):
        return nn.functional.multi_margin_loss(self(batch[0]), batch[1])


def test_the_default_loss_does_not_replace_a_training_step_unasked():
    model = own(FromLightning, in_features=8, out_features=4)
    with pytest.raises(framework.ConfigError, match=r"training_step\(\) is not called"):
        train(own(Points), model)
    train(own(Points), model, {"losses.cross_entropy.weight": 1})


@pytest.mark.parametrize(
    ("words", "rate"),
    [
        ([], 2e-5),
        (["model.text_encoder.frozen=true"], 1e-3),
        (["parameter_groups.lr.text_encoder=1e-5"], 1e-3),
        (["model.lora=true"], 1e-3),
        (["model.text_encoder.pretrained=false"], 1e-3),
    ],
)
def test_the_rate_is_for_fine_tuning_where_pretrained_weights_get_it(words, rate):
    framework.train(None, [*on_bert(), *words])
    assert saved()["optimizer"]["lr"] == rate


def on_bert():
    import transformers

    from tests.step.test_awkward_models import save_checkpoint

    sizes = {"vocab_size": 16, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    save_checkpoint(transformers.BertModel(transformers.BertConfig(**sizes, intermediate_size=8)))
    Path("rows.csv").write_text("text,label\na,x\nb,y\n")
    words = ["dataset=annotations", "dataset.train=rows.csv", "dataset.val_fraction=0", "dataset.test_fraction=0"]
    words += ["model=text_only", "model.text_encoder.name=saved"]
    return [*words, "training.max_updates=1", "loggers=null", "env.save_dir=run"]


def test_a_sentence_models_dense_layer_is_not_left_out_unasked():
    words = on_bert()
    kinds = {"": "Transformer", "1_Pooling": "Pooling", "2_Dense": "Dense"}
    modules = [{"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in kinds.items()]
    Path("saved/modules.json").write_text(json.dumps(modules))
    Path("saved/1_Pooling").mkdir()
    Path("saved/1_Pooling/config.json").write_text('{"pooling_mode_mean_tokens": true}')
    with pytest.raises(framework.ConfigError, match=r"lacks the Dense layer.*pooling=mean"):
        framework.train(None, words)
    framework.train(None, [*words, "model.text_encoder.pooling=mean"])
