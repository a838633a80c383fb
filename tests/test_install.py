"""The package as users get it. The new environments borrow this one's dependencies, which are gigabytes."""

import json
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

from tests.support.processes import ROOT

pytestmark = pytest.mark.install


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """A repository with the working tree's files, committed or not."""
    folder = tmp_path_factory.mktemp("clone")
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", f"--git-dir={folder / '.git'}"]
    subprocess.run(["git", "init", "-q", folder], check=True)
    subprocess.run([*git, f"--work-tree={ROOT}", "add", "."], cwd=ROOT, check=True)
    for words in (["commit", "-qm", "Add the tree"], ["checkout", "-q", "."]):
        subprocess.run([*git, *words], cwd=folder, check=True)
    return folder


@pytest.fixture(scope="module")
def wheel(clone, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run([sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", folder, clone], check=True)
    return next(folder.glob("*.whl"))


def environment(folder):
    venv.create(folder, with_pip=True)
    (site,) = folder.glob("lib/*/site-packages")
    # A plain path is not searched for further .pth files, so this checkout stays out of reach.
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    return folder / "bin"


def accuracy(folder):
    (result,) = Path(folder).glob("runs/digits-*/result.json")
    return json.loads(result.read_text())["test"]["accuracy"]


def test_the_wheel_adds_one_package_with_configs_and_projects_inside(wheel):
    names = zipfile.ZipFile(wheel).namelist()
    assert {name.split("/")[0] for name in names if ".dist-info" not in name} == {"framework"}
    assert {"framework/configs/defaults.yaml", "framework/projects/vision/configs/digits.yaml"} <= set(names)


@pytest.mark.parametrize("source", ["wheel", "git URL", "clone"])
def test_an_installed_package_trains_from_an_empty_folder(start, tmp_path, clone, wheel, source):
    scripts = environment(tmp_path / "venv")
    what = {"wheel": wheel, "git URL": f"git+{clone.as_uri()}", "clone": "."}[source]
    start(scripts / "pip", "install", "--no-deps", "--ignore-installed", what, folder=clone).expect(0)
    start(scripts / "train", "config=digits", "training.max_updates=2").expect(0)  # `make train` trains to the end.
    assert 0 < accuracy(tmp_path) < 1
    start(scripts / "lockstep", "new", "shapes").expect(0)
    assert "shapes.parts.Net" in start(scripts / "train", "config=shapes/configs/base.yaml", "--cfg=job").expect(0)
    assert str(tmp_path) in start(scripts / "python", "-c", "import framework; print(framework.__file__)").expect(0)


def test_make_train_installs_and_trains(start, clone):
    environment(clone / ".venv")
    start("make", "train", f"PYTHON={sys.executable}", folder=clone).expect(0, deadline=280)
    assert accuracy(clone) >= 0.97
