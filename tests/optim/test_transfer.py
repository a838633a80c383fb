"""The recipes of fine-tuning, each against the library that it comes from."""

import pytest
import timm
import timm.optim
import torch
from torchvision.transforms import v2

import framework
from framework.optim.groups import parameter_groups
from tests.support import runs
from tests.support.multimodal import CONV, TINY, WORDS, shop, write_coco, write_shop

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", ["MixUp", "CutMix"])
def test_mixing_is_torchvisions(name):
    images, labels = torch.rand(6, 3, 20, 30), torch.tensor([0, 1, 2, 3, 1, 0])
    for seed in range(10):
        torch.manual_seed(seed)
        ours = getattr(framework.data, name)(1.0, num_classes=4)(
            {"image": images, "targets": labels}, {"image": images[-1:], "targets": labels[-1:]}
        )
        torch.manual_seed(seed)
        torch.rand(())  # For `probability`.
        theirs = getattr(v2, name)(alpha=1.0, num_classes=4)(images, labels)
        assert torch.allclose(ours["image"], theirs[0], atol=1e-6)
        assert torch.allclose(ours["targets"], theirs[1], atol=1e-6)


def test_only_training_batches_are_mixed_however_they_are_cut():
    words = [
        "model=mlp",
        "optimizer=sgd",
        "scheduler=null",
        "training.max_updates=6",
        "loggers=null",
        "model.dropout=0",
    ]
    mixed = [*words, "batch_transforms=[mixup,cutmix]"]
    whole, cut, plain = (
        framework.train("digits", own)
        for own in ([*mixed, "training.micro_batch_size=null"], [*mixed, "training.micro_batch_size=7"], words)
    )
    assert runs.gap(whole.save_dir, cut.save_dir) < 1e-6 < 1e-4 < runs.gap(whole.save_dir, plain.save_dir)
    assert framework.train("digits", [*words, "run_type=val", f"checkpoint.init_from={whole.save_dir}"])[
        "val"
    ] == pytest.approx(whole["val"])


def test_a_stream_is_mixed_alike():
    words = ["dataset._target_=lab.parts.Streams", "model.dropout=0", "training.max_updates=9"]
    mixed = [*words, "batch_transforms=mixup", "batch_transforms.mixup.input_key=x"]
    for name, own in {"whole": [*mixed, "training.micro_batch_size=null"], "cut": mixed, "plain": words}.items():
        runs.train(name, *own)
    assert runs.gap("whole", "cut") < 1e-5 < 1e-3 < runs.gap("whole", "plain")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["batch_transforms=mixup"], "would mix 'image' and leave the other inputs"),
        (["batch_transforms.it._target_=torchvision.transforms.v2.MixUp"], "Use batch_transforms=mixup"),
        (["parameter_groups.frozen_until.image_encodre=1"], "Did you mean 'image_encoder'"),
        (["parameter_groups.frozen_until.image_encoder=0.5"], "whole number"),
        (
            ["parameter_groups.frozen_until.image_encoder=1", "model.image_encoder.frozen=true"],
            "no parameter that would train",
        ),
        (
            ["parameter_groups.layer_decay=0.5", "scheduler={_target_:torch.optim.lr_scheduler.OneCycleLR,max_lr:1}"],
            "one rate",
        ),
    ],
)
def test_what_would_do_something_else_is_refused(words, message):
    write_shop("shop", 16)
    with pytest.raises(framework.ConfigError, match=message):
        framework.train(None, [*shop("shop"), *TINY["concat"], "training.max_updates=9", *words])


def scales(model, decay=0.75):
    names = {parameter: name for name, parameter in model.named_parameters()}
    return {
        names[p]: group.scale
        for group in parameter_groups(model, [], {}, False, decay)
        for p in group.options["params"]
    }


@pytest.mark.parametrize("name", ["vit_tiny_patch16_224", "resnet18"])
def test_layer_decay_gives_timms_rates(name):
    with torch.device("meta"):
        network = timm.create_model(name)
    groups = timm.optim.param_groups_layer_decay(network, layer_decay=0.75)
    expected = {
        own: group["lr_scale"]
        for own, p in network.named_parameters()
        for group in groups
        if any(p is q for q in group["params"])
    }
    assert scales(network) == pytest.approx(expected)
    encoder = framework.models.TimmEncoder([3, 224, 224], name, pretrained=False)
    ours = scales(framework.models.Unimodal({"head": framework.models.ClassificationHead(3)}, encoder))
    assert {
        own.removeprefix("image_encoder.network."): scale for own, scale in ours.items() if "heads" not in own
    } == pytest.approx({own: scale for own, scale in expected.items() if not own.startswith(("head", "fc"))})
    assert {scale for own, scale in ours.items() if "heads" in own} == {1}


def test_layer_decay_finds_the_blocks_of_other_models():
    import transformers

    sizes = {
        "hidden_size": 8,
        "num_hidden_layers": 3,
        "num_attention_heads": 1,
        "intermediate_size": 8,
        "vocab_size": 9,
    }
    found = scales(transformers.BertForSequenceClassification(transformers.BertConfig(**sizes)), 0.5)
    parts = {"embeddings": 1 / 16, "layer.0": 1 / 8, "layer.1": 1 / 4, "layer.2": 1 / 2, "pooler": 1, "classifier": 1}
    assert {part: {scale for name, scale in found.items() if part in name} for part in parts} == {
        part: {scale} for part, scale in parts.items()
    }


def test_each_layer_steps_at_its_rate():
    words = [
        "model=mlp",
        "model.hidden=[8,8]",
        "optimizer=sgd",
        "optimizer.lr=1",
        "scheduler=null",
        "training.max_updates=1",
    ]
    choices = ("optimizer.lr=0", "training.seed=0", "parameter_groups.layer_decay=0.5")
    start, plain, decayed = (
        runs.weights(framework.train("digits", [*words, own, "loggers=null"]).save_dir) for own in choices
    )
    ratios = {
        name: float((decayed[name] - start[name]).norm() / (plain[name] - start[name]).norm())
        for name in start
        if "weight" in name
    }
    assert ratios == pytest.approx(
        {"features.1.weight": 0.25, "features.4.weight": 0.5, "classifier.weight": 1}, rel=1e-3
    )


def test_a_thaw_is_at_the_epochs_first_update_also_across_a_resume():
    words = [
        "model=convnet",
        "model.batch_norm=true",
        "model.channels=[4]",
        "scheduler=null",
        "training.batch_size=500",
        "training.micro_batch_size=null",
    ]
    words += ["parameter_groups.frozen_until.features=2", "loggers=null", "training.max_epochs=9"]

    def features(folder, updates, *more):
        framework.train("digits", [*words, f"env.save_dir={folder}", f"training.max_updates={updates}", *more])
        return {name: value for name, value in runs.weights(folder).items() if name.startswith("features")}

    start = features("run", 1)
    assert int(start["features.1.num_batches_tracked"]) == 0
    assert [runs.gap(start, features("run", updates)) for updates in (5, 6)] == [0, 0]  # An epoch has three.
    thawed = features("run", 7)
    assert all(not torch.equal(thawed[name], start[name]) for name in start)
    assert runs.gap(features("run", 9), features("whole", 9)) == runs.gap("run", "whole") == 0


@pytest.mark.parametrize("objective", ["contrastive", "siglip"])
@pytest.mark.parametrize("groups", ["image_id", "null"])
def test_accumulated_contrastive_gradients_are_the_whole_batchs(objective, groups):
    write_coco("coco", images=10)
    words = [
        "dataset=coco_captions",
        "dataset.root=coco",
        "dataset.image_processor.size=16",
        "dataset.val_fraction=0",
        *CONV,
        *WORDS,
    ]
    words += ["model=dual_encoder", f"objective={objective}", f"losses.{objective}.group_key={groups}", "loggers=null"]
    words += ["optimizer=sgd", "optimizer.lr=1", "training.max_updates=1", "training.batch_size=14"]
    whole, cut = (framework.train(None, [*words, f"training.micro_batch_size={size}"]) for size in ("null", 4))
    assert runs.gap(whole.save_dir, cut.save_dir) < 1e-5  # At a rate of 1, the difference of the gradients.
    assert runs.gap(*(runs.load_file(run.save_dir / "model" / "losses.safetensors") for run in (whole, cut))) < 1e-5
    assert cut["test"] == pytest.approx(whole["test"], abs=1e-4)


def test_both_passes_drop_out_the_same_units_and_count_once(monkeypatch):
    write_coco("coco", images=4)
    seen, forward = [], framework.models.DualEncoder.forward
    monkeypatch.setattr(
        framework.models.DualEncoder, "forward", lambda *given: seen.append(forward(*given)) or seen[-1]
    )
    words = [
        "dataset=coco_captions",
        "dataset.root=coco",
        "dataset.image_processor.size=16",
        "dataset.val_fraction=0",
        "dataset.test=null",
    ]
    words += [
        "model=dual_encoder",
        "objective=contrastive",
        "model.image_encoder.name=test_resnet",
        "model.image_encoder.pretrained=false",
    ]
    words += [
        *TINY["text_only"][1:],
        "dataset.test_fraction=0",
        "training.max_updates=1",
        "training.micro_batch_size=4",
        "loggers=null",
    ]
    run = framework.train(None, words).save_dir
    assert [torch.allclose(seen[n]["text_embeds"], seen[n + 2]["text_embeds"], atol=1e-6) for n in (0, 1)] == [True] * 2
    assert {int(value) for name, value in runs.weights(run).items() if name.endswith("num_batches_tracked")} == {2}


def test_siglips_loss_is_that_of_transformers():
    import transformers

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    config = transformers.SiglipConfig(text_config=sizes, vision_config=sizes | {"image_size": 16})
    network = transformers.SiglipModel(config).eval()
    network.logit_scale.data.fill_(2.0)
    network.logit_bias.data.fill_(-3.0)
    output = network(input_ids=torch.randint(99, (5, 4)), pixel_values=torch.rand(5, 3, 16, 16), return_loss=True)
    ours = framework.losses.SigLIP(temperature=float(torch.tensor(-2.0).exp()), logit_bias=-3)(output, {})
    assert torch.allclose(ours / 5, output.loss, atol=1e-5)
