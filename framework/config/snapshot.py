"""A copy of the code as it was at submission: the user's projects, and Lockstep itself."""

import glob
import hashlib
import itertools
import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import framework
from framework.config import projects
from framework.utils.files import filling

MAX_FILE_BYTES = 1_000_000
MAX_ENTRIES = 200  # A folder with more, and no Python among them, is data.
_LEVELS_WITHOUT_CODE = 2


@dataclass(frozen=True)
class Snapshot:
    root: Path

    @property
    def library(self) -> Path:
        """Holds what is imported as an installed package."""
        return self.root / "library"

    def has_schema_of(self, other: "Snapshot") -> bool:
        """Whether the two copies of Lockstep know the same config keys, so that one can run what the other composed."""

        def dialect(package: Path) -> list[bytes]:
            patterns = ("config/**/*.py", "configs/**/*.yaml", "sweeps/executors/trial_main.py")
            files = [path for pattern in patterns for path in package.glob(pattern)]
            return [path.read_bytes() for path in sorted(files)]

        return self == other or dialect(self.library / "framework") == dialect(other.library / "framework")

    def copy_of(self, project: Path) -> Path:
        """A project that has moved since is known by its name."""
        copy = self.root / _place_of(project)
        namesakes = [] if copy.exists() else list(self.root.glob(f"projects/*/{glob.escape(project.name)}"))
        return namesakes[0] if len(namesakes) == 1 else copy

    def import_path(self, user_projects: Sequence[Path]) -> list[str]:
        """This process's own path, but with each copy before its original."""
        path = [self.library]
        outer = [folder for project in user_projects for folder in (project.parent, project)]
        for entry in [*(Path(item).resolve() for item in sys.path), *outer]:
            path += [self.copy_of(project).parent for project in user_projects if project.parent == entry]
            owner = next((project for project in user_projects if entry.is_relative_to(project)), None)
            copy = owner and self.copy_of(owner) / entry.relative_to(owner)
            path.append(copy if copy and copy.exists() and not copy.is_symlink() else entry)
        return [str(entry) for entry in dict.fromkeys(path)]


def moved_with(project: str, run: Path) -> str:
    """A trial names its project's copy by where the sweep lay then: SWEEP/code/SNAPSHOT/projects/HASH/NAME."""
    inside = Path(project).parts[-5:]
    moved = run.parent.parent.joinpath(*inside)
    return str(moved) if inside[:3:2] == ("code", "projects") and moved.is_dir() else project


def take_snapshot(parent: Path, user_projects: Sequence[Path]) -> Snapshot:
    """Named by its Python code, and then by all its content, so what has not changed is not copied again."""
    package = Path(framework.__file__).parent
    sources = {Path("library/framework"): package}
    if package != projects.SHIPPED:  # A checkout. The copy is laid out like a wheel.
        sources |= {Path("library/framework", name): projects.SHIPPED / name for name in ("configs", "projects")}
    sources |= {Path("library", project.name): project for project in projects.installed_projects()}
    sources |= {_place_of(project): project for project in user_projects}
    entries = {
        place / path.relative_to(source): ((path.read_bytes(), path.stat().st_mode) if is_copied else path)
        for place, source in sources.items()
        for path, is_copied in _entries(source)
    }
    code = {place: entry for place, entry in entries.items() if place.suffix == ".py"}
    root = parent / "-".join(hashlib.sha256(repr(part).encode()).hexdigest()[:8] for part in (code, entries))
    if not root.exists():
        _write(entries, [*sources], root)
    return Snapshot(root)


def _place_of(project: Path) -> Path:
    """Each in a folder of its own, since two projects may have one name."""
    return Path("projects", hashlib.sha256(os.fsencode(project)).hexdigest()[:8], project.name)


def _entries(folder: Path, in_configs: bool = False) -> Iterator[tuple[Path, bool]]:
    """Each path, and whether it is copied. Data is linked, so that it is still found beside the code."""
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") or path.name == "__pycache__" or not os.access(path, os.R_OK):
            continue
        if not path.is_dir():
            is_code = path.suffix in (".py", *projects.SUFFIXES)
            yield path, path.is_file() and (is_code or path.stat().st_size <= MAX_FILE_BYTES)
        elif in_configs or path.name == "configs":
            yield from [(path, False)] if path.is_symlink() else _entries(path, True)
        elif _holds_code(path, _LEVELS_WITHOUT_CODE) and not folder.resolve().is_relative_to(path.resolve()):
            yield from _entries(path)
        else:
            yield path, False


def _holds_code(folder: Path, levels: int) -> bool:
    if not os.access(folder, os.R_OK | os.X_OK):
        return False
    if any((folder / name).exists() for name in ("pyvenv.cfg", "conda-meta", "sweep.json", "run.json")):
        return False
    with os.scandir(folder) as listing:
        first = list(itertools.islice(listing, MAX_ENTRIES + 1))
    if (folder / "__init__.py").exists() or any(item.name.endswith(".py") or item.name == "configs" for item in first):
        return True
    below = (Path(item.path) for item in first if item.is_dir() and item.name.isidentifier())
    return levels > 0 and len(first) <= MAX_ENTRIES and any(_holds_code(path, levels - 1) for path in below)


def _write(entries: dict[Path, tuple[bytes, int] | Path], folders: list[Path], root: Path) -> None:
    with filling(root) as partial:
        for folder in {*folders, *(place.parent for place in entries)}:
            (partial / folder).mkdir(parents=True, exist_ok=True)
        for place, content in entries.items():
            if isinstance(content, tuple):
                (partial / place).write_bytes(content[0])
                (partial / place).chmod(content[1])
            else:
                (partial / place).symlink_to(content)
