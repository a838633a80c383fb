"""The conformance suite, and what is particular to each backend, behind as few launches as there can be."""

import functools
import re

import pytest

from tests.engines.conformance import CHECKS, EXPERIMENT, SUBJECTS, Evidence, Subject
from tests.step.cases import HEAD
from tests.support import runs
from tests.support.processes import ROOT
from tests.support.ranks import assert_finished, run_jobs

pytestmark = [pytest.mark.engine, pytest.mark.timeout(900)]

NORM = ["model.norm=true", "training.sync_batchnorm=true", "training.micro_batch_size=null", "model.dropout=0"]
EARLY = ["training.early_stop.patience=9", "training.evaluation_interval=5", "training.early_stop.metric=loss"]
# Variations that must give the weights of `single`, each with the subjects that run it.
ZERO = [f"deepspeed, stage {stage}" for stage in (1, 2, 3)]
VARIATIONS = {
    "sync-batchnorm": (
        [*NORM, "training.batch_size=24", "dataset.size=96"],
        ["horovod", ZERO[1], ZERO[2], "a project's own"],
    ),
    "branching": (["model._target_=lab.parts.Branching"], ["horovod", "a project's own", "xla"]),
    "tied": (["model._target_=lab.parts.Tied"], [*ZERO, "xla", "xla, SPMD"]),
    "frozen": (["model._target_=lab.parts.Awkward", "parameter_groups.lr.body=0.5"], ZERO),
    "tokens": (["dataset._target_=lab.parts.Tokens", "model.dropout=0"], ["horovod", ZERO[1], "xla, SPMD"]),
    "convnet": (
        ["dataset=digits", "model._target_=framework.models.ConvNet", "model.dropout=0"],
        [ZERO[0], ZERO[2], "xla"],
    ),
    "best-weights": ([*EARLY, "training.early_stop.mode=max"], [ZERO[2]]),
    "average": (["callbacks.ema._target_=framework.training.EMA", "callbacks.ema.decay=0.9"], [ZERO[0], "xla"]),
    "rule": ([*HEAD, "update_rule._target_=lab.rules.Alternating"], ["horovod", "a project's own", "xla"]),
    "teacher": (
        ["update_rule=distillation", "update_rule.teacher={_target_:lab.parts.Net}", "update_rule.weights=null"],
        [ZERO[1], ZERO[2], "xla"],
    ),
    "meddling": (["callbacks.shrink._target_=lab.faults.Shrink"], [ZERO[1]]),
}
SGD = ["optimizer=sgd", "optimizer.lr=0.1", "optimizer.momentum=0.9", "training.max_updates=12"]
CLOSER = ["callbacks.closer._target_=lab.faults.Closer", "training.max_updates=1"]
OTHER_JOBS = {
    "horovod": {"bf16": ["training.precision=bf16", "training.max_updates=3"]},
    ZERO[0]: {"bf16": ["training.precision=bf16", "training.max_updates=3"]},
    ZERO[1]: {
        "branching": ["model._target_=lab.parts.Branching"],
        "poison": ["dataset.flaw=poison"],
    },
    ZERO[2]: {"unbroken#test": ["run_type=test"]},
    "xla": {
        "bf16": ["training.precision=bf16", "training.max_updates=3"],
        "dropout": ["model.dropout=0.25", "training.max_updates=6"],
        "dropout-resumed#stops": ["model.dropout=0.25", "training.max_updates=3"],
        "dropout-resumed#ends": ["model.dropout=0.25", "training.max_updates=6"],
        "late-spmd": ["backend.spmd=true"],
        "debug": ["backend.debug=true", "training.max_updates=1"],
    },
    "ray, with ddp": {"slow-end": [*CLOSER, "fault=sleep10:0:close,raise:0:close"]},
    "xla, SPMD": {"sharded": ["callbacks.look._target_=lab.faults.Sharding", "training.max_updates=1"]},
}


def beside(name):
    """Tests that read one launch go to one of pytest's workers."""
    return pytest.mark.xdist_group(f"launch {[item.launch for item in SUBJECTS.values()].index(SUBJECTS[name].launch)}")


def slug(name):
    return re.sub(r"\W+", "-", name)


def varied(subject, variation, words=None):
    extra = VARIATIONS[variation][0]
    own_model = any(word.startswith("model._target_") for word in extra)
    return [*EXPERIMENT, *subject.model * (not own_model), *(words or subject.words).split(), *SGD, *extra]


def jobs_of(name):
    subject = SUBJECTS[name]
    more = {variation: varied(subject, variation) for variation, (_, names) in VARIATIONS.items() if name in names}
    for job, words in OTHER_JOBS.get(name, {}).items():
        more[job] = subject.experiment(*words)
    return subject.jobs(slug(name)) | {f"{slug(name)}/{job}": words for job, words in more.items()}


@pytest.fixture(scope="module")
def evidence_of(isolated, tmp_path_factory):
    @functools.cache
    def launch(kind):
        ranks, python, *_ = kind
        folder = tmp_path_factory.mktemp("launch")
        jobs = {
            job: words for name in SUBJECTS if SUBJECTS[name].launch == kind for job, words in jobs_of(name).items()
        }
        try:
            return folder, run_jobs(folder, ranks, jobs, deadline=800, python=[*isolated, python])
        except AssertionError as error:
            return folder, error  # So that it is not tried again for each check.

    @functools.cache
    def reference(model):
        folder = tmp_path_factory.mktemp("reference") / "run"
        runs.train(folder, *Subject("backend=single", model=model).experiment())
        return folder

    def find(name):
        subject = SUBJECTS[name]
        folder, outcomes = launch(subject.launch)
        if isinstance(outcomes, Exception):
            raise outcomes
        own = {job.partition("/")[2]: ranks for job, ranks in outcomes.items() if job.startswith(f"{slug(name)}/")}
        return Evidence(subject, folder / slug(name), own, reference(subject.model))

    return find


def documented(heading):
    """The rows of the table that starts with this heading."""
    lines = (ROOT / "docs" / "engines.md").read_text().partition(f"\n| {heading} |")[2].partition("\n\n")[0]
    return [[cell.strip() for cell in line.strip(" |").split("|")] for line in lines.splitlines()[2:]]


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize("name", [pytest.param(name, marks=beside(name)) for name in SUBJECTS])
def test_conformance(evidence_of, name, check):
    CHECKS[check](evidence_of(name))


def test_the_table_claims_only_what_is_tested():
    assert [name for _, names in documented("Tested") for name in names.replace("`", "").split("; ")] == list(SUBJECTS)
    assert [row[0] for row in documented("Check")] == list(CHECKS)


@pytest.mark.parametrize(
    ("variation", "name"),
    [pytest.param(key, name, marks=beside(name)) for key, (_, names) in VARIATIONS.items() for name in names],
)
def test_a_variation_gives_the_weights_and_metrics_of_single(evidence_of, tmp_path, variation, name):
    evidence = evidence_of(name)
    assert_finished(evidence.outcomes[variation])
    expected = runs.train(tmp_path / "run", *varied(evidence.subject, variation, "backend=single"))
    assert runs.gap(evidence.folder / variation, tmp_path / "run") <= 1e-5
    assert runs.result(evidence.folder / variation)["test"] == pytest.approx(expected["test"], abs=1e-5)


@pytest.mark.parametrize("name", [pytest.param(name, marks=beside(name)) for name in ("horovod", ZERO[0], "xla")])
def test_bf16_is_near_that_of_single(evidence_of, tmp_path, name):
    evidence = evidence_of(name)
    assert_finished(evidence.outcomes["bf16"])
    expected = runs.train(tmp_path / "run", *EXPERIMENT, *evidence.subject.model, *OTHER_JOBS[name]["bf16"])
    assert runs.result(evidence.folder / "bf16")["test"]["loss"] == pytest.approx(expected["test"]["loss"], abs=0.01)


@beside("horovod")
def test_horovod_keeps_adams_moments_alike_on_every_rank_through_a_resume(evidence_of):
    evidence = evidence_of("horovod")
    seen = [*evidence.events("unbroken", "moments"), *evidence.events("resumed#ends", "moments")]
    assert len(seen) == 6
    assert {(event["digest"], event["count"]) for event in seen} == {(seen[0]["digest"], 12)}


@beside(ZERO[1])
def test_deepspeed_refuses_what_it_would_get_wrong(evidence_of):
    outcomes = evidence_of(ZERO[1]).outcomes
    for outcome in outcomes["branching"]:
        assert outcome["code"] == 2
        assert "needs every pass to train the same parameters, unlike model.never.bias" in outcome["error"]
    assert [outcome["code"] for outcome in outcomes["poison"] if "not finite" in outcome["error"]] == [1] * 3


@beside(ZERO[2])
def test_deepspeed_evaluates_a_finished_run(evidence_of):
    outcomes = evidence_of(ZERO[2]).outcomes
    assert outcomes["unbroken#test"][0]["result"]["test"] == outcomes["unbroken"][0]["result"]["test"]


@beside("xla")
def test_xla_runs_on_its_device_and_keys_its_dropout(evidence_of):
    evidence = evidence_of("xla")
    assert [(event["device"], event["debug"]) for event in evidence.events("debug", "moments")] == [("xla", "1")]
    assert runs.gap(evidence.folder / "dropout", evidence.folder / "dropout-resumed") == 0
    assert "Start a new one" in evidence.outcomes["late-spmd"][0]["error"]


@beside("xla, SPMD")
def test_spmd_splits_the_samples_over_the_devices(evidence_of):
    assert {event["layout"] for event in evidence_of("xla, SPMD").events("sharded", "sharding")} == {
        "{devices=[2,1]0,1}"
    }


@beside("a project's own")
def test_a_projects_backend_is_torn_down_after_failure_and_success(evidence_of):
    evidence = evidence_of("a project's own")
    ends = [[event["failed"] for event in evidence.events(f"chain#{job}", "own teardown")] for job in ("fails", "ends")]
    assert ends == [[True] * 3, [False] * 3]


@beside("ray, with ddp")
def test_a_remote_launcher_waits_for_a_slow_teardown_and_reports_its_error(evidence_of):
    (outcome,) = evidence_of("ray, with ddp").outcomes["slow-end"]
    assert (outcome["code"], outcome["error"][-17:]) == (1, "the planted fault")
