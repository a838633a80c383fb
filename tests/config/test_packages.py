import importlib.metadata
import os

from framework.utils import packages


def install(site, name, version):
    (folder := site / f"{name}-{version}.dist-info").mkdir(parents=True)
    (folder / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    (folder / "entry_points.txt").write_text(f"[lab.things]\n{name} = {name}\n")


def test_packages_are_those_that_python_finds_even_after_an_install(tmp_path, monkeypatch):
    for site, version in (("shadowed", "2.0"), ("first", "1.0")):
        install(tmp_path / site, "plug", version)
        os.utime(tmp_path / site, (1, 1))  # The clock may not tick before the next install.
        monkeypatch.syspath_prepend(tmp_path / site)
    assert packages.versions()["plug"] == importlib.metadata.version("plug") == "1.0"
    assert [entry.name for entry in packages.entry_points("lab.things")] == ["plug"]

    install(tmp_path / "shadowed", "later", "3.0")
    assert [entry.name for entry in packages.entry_points("lab.things")] == ["plug", "later"]
    for name in ("later", "torch"):
        assert packages.versions()[name] == importlib.metadata.version(name)
