"""Update rules and named optimizers, on one process."""

import functools
import json
import shutil
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from sklearn.datasets import load_digits
from sklearn.neural_network import MLPClassifier
from torch import nn

import framework
from framework.models import GAN as Network
from tests.step import scripts
from tests.step.cases import ALTERNATING, CALIBRATED, DISTILLATION, GAN, HEAD, PLAIN, WITNESS
from tests.step.test_plain_pytorch import WEIGHTED, train
from tests.support import runs
from tests.support.processes import ROOT
from tests.support.runs import gap

TEACHER = ROOT / "projects" / "vision" / "digits_teacher"


def shipped(name, *overrides, folder="run", fault=""):
    return runs.train(Path(folder).resolve(), f"env.user_dir={runs.LAB}", *overrides, config=name, fault=fault)


def test_the_gan_equals_a_hand_written_loop():
    shipped("digits_gan", *GAN)
    assert gap("run", scripts.shipped_gan(24)) < 1e-5


def test_the_original_gan_equals_a_hand_written_loop():
    original = ["update_rule.n_critic=1", "update_rule.gradient_penalty=0"]
    original += [f"losses.{name}.kind=logistic" for name in ("generator", "discriminator")]
    sgd = ["optimizer={_target_:torch.optim.SGD,lr:0.1}", "scheduler=null"]
    sgd += ["optimizers.discriminator={_target_:torch.optim.SGD,lr:0.1,modules:[discriminator]}"]
    shipped("digits_gan", *GAN, *original, *sgd)
    assert gap("run", scripts.gan(24, functools.partial(torch.optim.SGD, lr=0.1))) < 1e-5


@pytest.mark.slow
def test_the_gan_draws_every_digit_and_an_untrained_one_does_not():
    digits = load_digits()
    judge = MLPClassifier(random_state=0, max_iter=500).fit(digits.data / 16, digits.target)

    def confident_counts(gan):
        torch.manual_seed(0)
        chances = torch.from_numpy(judge.predict_proba(gan.sample(1000).detach().flatten(1).double().numpy()))
        return chances.argmax(1)[chances.amax(1) > 0.9].bincount(minlength=10)

    shipped("digits_gan")
    assert confident_counts(framework.load_model("run").module).min() >= 50
    assert confident_counts(Network([1, 8, 8])).min() == 0


def test_distillation_equals_a_hand_written_loop_and_exports_the_student_alone():
    shipped("digits_distillation", *DISTILLATION)
    assert gap("run", scripts.distil(24)) < 1e-5
    assert sorted(path.name for path in Path("run/model").iterdir()) == ["model.json", "model.safetensors"]
    assert "teacher" not in Path("run/model/model.json").read_text()


def test_a_teacher_may_be_any_module_with_its_weights():
    torch.save(framework.load_model(TEACHER).module.state_dict(), "teacher.pt")
    module = "update_rule.teacher={_target_:framework.models.ConvNet,channels:[16,32],hidden:64,dropout:0.5}"
    for number, weights in enumerate([TEACHER, "teacher.pt"]):
        shipped("digits_distillation", *DISTILLATION, module, f"update_rule.weights={weights}", folder=str(number))
        assert gap(str(number), scripts.distil(24)) < 1e-5
    with pytest.raises(framework.ConfigError, match="set weights to the teacher's"):
        shipped("digits_distillation", module)


def test_a_run_keeps_its_teacher_until_the_config_names_another():
    shutil.copytree(TEACHER, "teacher")
    overrides = [*DISTILLATION, "update_rule.teacher=teacher"]
    shipped("digits_distillation", *overrides, "training.max_updates=12")
    shipped("digits", "training.max_updates=1", "model.channels=[16,32]", "model.hidden=64", folder="poor")
    shutil.copy("poor/model/model.safetensors", "teacher")
    kept = shipped("digits_distillation", *overrides)
    assert gap("run", scripts.distil(24)) < 1e-5
    assert framework.train("run", ["run_type=val"])["val"] == pytest.approx(kept["val"])
    other = framework.train("run", ["run_type=val", "update_rule.teacher=poor"])
    assert other["val"]["loss/distillation"] < kept["val"]["loss/distillation"] / 2


def test_a_teacher_of_other_classes_is_refused():
    shutil.copytree(TEACHER, "teacher")
    description = json.loads(Path("teacher/model.json").read_text())
    description["info"]["classes"] = list("9876543210")
    Path("teacher/model.json").write_text(json.dumps(description))
    with pytest.raises(framework.ConfigError, match="numbers its classes otherwise"):
        shipped("digits_distillation", "update_rule.teacher=teacher", "update_rule.classes=[a,b]")


def test_named_optimizers_step_with_their_own_clipping_and_schedule():
    class Head(torch.optim.Adam):
        steps = 0

        def step(self):
            nn.utils.clip_grad_norm_(self.param_groups[0]["params"], 0.1)
            self.param_groups[0]["lr"], self.steps = 0.05 * 0.5 ** (self.steps // 5), self.steps + 1
            super().step()

    def optimizers(model):
        return [torch.optim.SGD(model.body.parameters(), lr=0.1, momentum=0.9), Head(model.head.parameters())]

    train(*HEAD)
    assert gap("run", scripts.fit(WEIGHTED, optimizers=optimizers)[0]) < 1e-5
    body = "optimizers.body={_target_:torch.optim.SGD,modules:['body.*'],lr:0.1,momentum:0.9}"
    train(*HEAD, body, "optimizer=null", folder="all named")
    assert gap("run", "all named") == 0


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_rule_and_its_optimizers_resume_to_the_bit(precision):
    overrides = [*ALTERNATING, f"training.precision={precision}"]
    train(*overrides, folder="whole")
    with suppress(framework.Interrupted):
        train(*overrides, fault="TERM:*:train:7")
    assert runs.status("run")["update"] == 7
    train(*overrides)
    assert gap("run", "whole") == 0
    assert runs.history("run") == runs.history("whole")
    assert runs.history("run")[-2]["loss"] < runs.history("run")[0]["loss"]


def test_a_rules_own_weights_train_and_come_back_for_an_evaluation():
    trained = train(*CALIBRATED)
    assert set(runs.weights("run")) == set(scripts.plain.Net().state_dict())
    assert framework.train("run", ["run_type=val"])["val"] == pytest.approx(trained["val"])
    train(*CALIBRATED, "optimizers.own={_target_:torch.optim.SGD,lr:0,modules:rule.layer}", folder="still")
    assert gap("run", "still") > 0.01


def test_a_rules_modules_keep_their_modes():
    train("update_rule._target_=lab.rules.Teaching")
    assert gap("run", scripts.fit(WEIGHTED)[0]) < 1e-5


def test_cuda_graphs_give_way_to_a_rule_of_ones_own(capsys):
    train(*CALIBRATED, "training.cuda_graph=true")
    assert "without CUDA graphs: the update rule does not say graph_safe" in capsys.readouterr().err


def test_work_that_is_lost_gets_a_warning(capsys):
    train(*HEAD, "update_rule={_target_:lab.rules.Flawed,flaw:discards}")
    warnings = capsys.readouterr().err
    assert warnings.count("discards gradients") == 1
    assert "never gave optimizers.head" in warnings


SIGMOID = ["update_rule.latent_size=32", "model={_target_:lab.plain.SigmoidGAN}", "update_rule.gradient_penalty=0"]


def flawed(flaw):
    return [f"update_rule={{_target_:lab.rules.Flawed,flaw:{flaw}}}"]


def optimizer(name, modules):
    return f"optimizers.{name}={{_target_:torch.optim.SGD,modules:{modules}}}"


@pytest.mark.parametrize(
    ("config", "overrides", "key", "words"),
    [
        (
            PLAIN,
            [*HEAD, optimizer("more", "[head.bias]")],
            "optimizers.more.modules",
            "already belongs to optimizers.head",
        ),
        (
            PLAIN,
            [optimizer("all", "[body,head]")],
            "optimizer",
            "no parameter to train. The entries of optimizers take",
        ),
        (PLAIN, [optimizer("one", "[haed]")], "optimizers.one.modules", "Did you mean 'head'?"),
        (PLAIN, [optimizer("one", "[body.1]")], "optimizers.one.modules", "names no parameter"),
        (PLAIN, [optimizer("one", "[]")], "optimizers.one.modules", "is missing"),
        (PLAIN, [optimizer("default", "head")], "optimizers.default", "another name"),
        (PLAIN, [*HEAD, "optimizer=null"], "optimizer", "nothing would train body.0.weight"),
        (PLAIN, [*HEAD, "optimizer=null", "scheduler=constant"], "scheduler", "optimizers.NAME.scheduler"),
        (PLAIN, [*HEAD, "optimizers.head.scheduler.gama=1"], "optimizers.head.scheduler.gama", "'gamma'?"),
        (PLAIN, [*HEAD, "optimizers.head.scheduler.interval=step"], "optimizers.head.scheduler.interval", "'epoch'"),
        (PLAIN, [*HEAD, "optimizers.head.clip_norm=-1"], "optimizers.head.clip_norm", "greater than 0"),
        (PLAIN, ["update_rule._target_=lab.rules.Misspelt"], "update_rule._target_", "Did you mean 'update'?"),
        (PLAIN, flawed("module"), "update_rule._target_", "Make the rule a torch.nn.Module"),
        (PLAIN, flawed("loss"), "update_rule", "Did you mean 'fit'?"),
        (PLAIN, flawed("late"), "update_rule", "made 'teacher' in an update"),
        ("digits_gan", [*SIGMOID, "losses.discriminator.kind=logistic"], "model", "ends in a sigmoid"),
        (PLAIN, flawed("twice"), "update_rule", "has no gradients to apply"),
        ("digits_gan", ["optimizers=null"], "optimizers", "holds both the generator and the discriminator"),
        ("digits_gan", ["losses.more._target_=framework.losses.GeneratorLoss"], "losses.more", "neither phase"),
        ("digits_gan", ["update_rule.real_key=images"], "update_rule.real_key", "'image'?"),
        ("digits_distillation", ["update_rule.teacher=nowhere"], "update_rule.teacher", "neither a run folder"),
        (
            "digits_distillation",
            ["model.num_classes=11", "losses.cross_entropy=null"],
            "update_rule.teacher",
            "same classes",
        ),
    ],
)
def test_a_mistake_exits_2_with_the_key_and_the_remedy(config, overrides, key, words):
    with pytest.raises(framework.ConfigError) as caught:
        shipped(config, *overrides, WITNESS)
    assert f": {key}: " in str(caught.value)
    assert words in str(caught.value)
