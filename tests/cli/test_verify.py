import shutil
import tempfile
from contextlib import chdir

import pytest

from framework.cli import lockstep
from framework.config import projects
from tests.support.processes import BIN
from tests.support.runs import NOISY
from tests.support.stand_ins import offline, write_all
from tests.support.warm_train import MODEL_LIBRARIES, NO_UNLOADING, shared

SHORTENED = {
    "digits": [],
    "digits_gan": [],
    "digits_distillation": [],
    "banking77": ["dataset.root=BANKING77"],
    "wnut17": ["dataset.root=WNUT17"],
    "flowers": ["dataset.root=flower_photos"],
    "fashion_mnist": ["dataset.root=fashion", "model.channels=[4,8]"],
    "image_folder": ["dataset.root=photos", "model.name=shufflenet_v2_x0_5"],
    "easy_vqa": [],
    "vqa2": ["dataset.root=VQA", "training.batch_size=8", "training.micro_batch_size=4"],
    "hateful_memes": ["dataset.root=MEMES"],
    "coco_retrieval": ["dataset.root=COCO", "training.batch_size=16"],
    "caption_matching": ["dataset.root=COCO"],
    "shakespeare": ["dataset.root=SHAKESPEARE"],
    "fuel_economy": ["dataset.root=FUEL"],
    "spoken_digits": ["dataset.root=recordings"],
    "an4": ["dataset.root=AN4"],
    "e2e": ["dataset.root=E2E"],
    "gsm8k_grpo": ["dataset.root=GSM8K", "rewards=length"],  # A random model's other rewards would all be equal.
    "oasst_dpo": ["dataset.root=OASST"],
    "caption_similarity": ["dataset.root=CXC"],
    "squad": ["dataset.root=SQUAD", "training.batch_size=8"],
    "nuclei": ["dataset.root=NUCLEI"],
    "coco_detection": ["dataset.root=COCO", "training.batch_size=4"],
    "coco_captioning": ["dataset.root=COCO"],
}


@pytest.fixture
def verify(tmp_path, capsys, monkeypatch):
    def run(code, *words):
        (tmp_path / "temporary").mkdir()
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
        before = set(tmp_path.rglob("*"))
        exit_code = lockstep.main(["verify", "--updates=4", *words])
        output = " ".join(capsys.readouterr().out.split())
        assert exit_code == code, output
        assert {path for path in tmp_path.rglob("*") if "torchinductor" not in str(path)} == before
        return output

    return run


@pytest.fixture(scope="module")
def generated(tmp_path_factory):
    with chdir(folder := tmp_path_factory.mktemp("generated")):
        write_all()
    return folder


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "backend"),
    [
        *((name, []) for name in projects.group_options("", projects.search_path([]))),
        *((name, ["backend=fsdp", "backend.shard_modules=[Linear]"]) for name in ("digits_gan", "digits_distillation")),
    ],
)
def test_every_shipped_experiment_passes(start, generated, tmp_path, name, backend):
    shutil.copytree(generated, tmp_path, dirs_exist_ok=True)
    words = ["verify", "--updates=4", f"config={name}", *SHORTENED[name], *offline(name, SHORTENED[name]), *backend]
    command = start(shared(*MODEL_LIBRARIES).python, BIN / "lockstep", *words, env=NO_UNLOADING)
    output = " ".join(command.expect(0).split())
    command.assert_leaves_nothing()
    assert "2 processes, interrupted 0 0 ok" in output
    assert "are those of rank 0" not in output


@pytest.mark.parametrize(
    ("flaw", "expected"),
    [
        (["dataset.flaw=unseeded"], "FAULT: 1 process, twice, first at update 1 Likely cause: unseeded data"),
        (
            ["losses.cross_entropy={_target_:lab.parts.CountingLoss}"],
            "FAULT: 1 process, interrupted, first at update 3 Likely cause: state missing",
        ),
        (
            ["losses.cross_entropy._target_=lab.parts.MeanLoss", "training.micro_batch_size=null", "model.dropout=0"],
            "FAULT: 1 micro-batch against 2, first at update 1 Likely cause: a loss returns a mean",
        ),
    ],
)
def test_a_planted_fault_is_named_with_its_first_update(verify, flaw, expected):
    assert expected in verify(1, f"config={NOISY}", *flaw)


def test_stated_limits_are_warnings_and_hide_no_rank_dependent_branch(verify):
    output = verify(
        1, f"config={NOISY}", "training.micro_batch_size=null", "model.norm=true", "model.flaw='rank branch'"
    )
    assert (
        "warning: 1 micro-batch against 2, first at update 1 Likely cause: dropout and BatchNorm, with no training"
        in output
    )
    assert "FAULT: 2 processes against 1, first at update 1 Likely cause: a rank-dependent branch" in output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "code", "expected"),
    [
        (["training.deterministic=true"], 0, "2 processes against 1 0 0 ok"),
        (["training.deterministic=true", "model.flaw='rank rounding'"], 1, "FAULT: 2 processes against 1, first at"),
        (["model.flaw='rank rounding'"], 0, "Verification passed."),
    ],
)
def test_a_last_bit_counts_where_bits_are_promised(start, tmp_path, words, code, expected):
    words = ["verify", "--updates=4", f"config={NOISY}", "model.norm=true", *words]
    assert expected in " ".join(start(shared().python, BIN / "lockstep", *words, env=NO_UNLOADING).expect(code).split())
