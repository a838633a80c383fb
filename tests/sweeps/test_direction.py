"""Which trials a sweep takes for good, and which for bad."""

import pytest

import framework
from framework.config.composition.overrides import Override
from framework.config.composition.sources import Sources
from framework.sweeps.algorithms import read_algorithm
from framework.sweeps.planning import check_components, plan
from framework.sweeps.space import Observation, Space


def ranking(metric, wanted=None, **arguments):
    spec = {"_target_": f"torchmetrics.{metric}", **arguments}
    fixed = [Override.of("metrics.accuracy", None), Override.of("metrics.it", spec)]
    return check_components(plan("digits", fixed, [{}], {}, Sources()), 1, 1, wanted)


def test_the_metric_says_which_way_is_better():
    assert not ranking("HammingDistance", task="multiclass").maximise
    assert not ranking("CalibrationError", task="multiclass").maximise
    assert ranking("F1Score", task="multiclass").maximise
    with pytest.raises(framework.ConfigError, match="Set --metric=min:it or max:it"):
        ranking("MeanMetric")
    assert ranking("MeanMetric", "max:it").maximise


def test_a_sweep_over_optimizers_gives_each_the_rate_of_the_experiment():
    trials = plan("digits", [], [{"optimizer": name} for name in ("adam", "sgd")], {}, Sources())
    assert [trial.config.settings.optimizer["lr"] for trial in trials] == [5e-3, 5e-3]


def test_the_gaussian_process_leaves_a_point_that_fails():
    """The score rises towards 1, and trials above 0.9 fail."""
    space, sampler = Space({"x": framework.Uniform(0, 1)}, None, 9), read_algorithm("sampler", "gp,n_startup_trials=3")
    seen = [Observation({"x": x}, "COMPLETE", x, ()) for x in (0.1, 0.3, 0.5, 0.7)]
    for _ in range(4):
        x = space.draw(sampler, True, seen)["x"]
        seen.append(Observation({"x": x}, *(("PRUNED", None) if x > 0.9 else ("COMPLETE", x)), ()))
    assert 1 <= sum(item.state == "PRUNED" for item in seen) <= 2
