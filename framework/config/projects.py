"""Projects: folders with `configs/` and Python modules beside it."""

import ast
import functools
import hashlib
import importlib
import importlib.util
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from omegaconf.basecontainer import BaseContainer

from framework.config.tree import as_list
from framework.errors import ConfigError, suggest
from framework.utils import packages

ENTRY_POINT = "lockstep.projects"
TASK_GROUP = "task"
SUFFIXES = (".yaml", ".yml")

# A wheel carries configs/ and projects/ inside the package; a checkout has them beside it.
_PACKAGE = Path(__file__).resolve().parent.parent
SHIPPED = _PACKAGE if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent
DEFAULTS = SHIPPED / "configs" / "defaults.yaml"


def project_of(config_file: Path) -> Path | None:
    """The user's project that holds this file, if any."""
    for folder in config_file.parents:
        if folder.name == "configs":
            return None if folder.parent in (SHIPPED, *shipped_projects()) else folder.parent
    return None


def named_in(config: Mapping[str, Any]) -> list[Path]:
    """Return the folders of a file's `env.user_dir` that are known before anything is resolved."""
    env = config.get("env")
    named = as_list(env.get("user_dir") if isinstance(env, dict) else None)
    folders = [Path(folder).expanduser().resolve() for folder in named if isinstance(folder, str)]
    return list(filter(Path.is_dir, folders))


def shipped_projects() -> list[Path]:
    return sorted(configs.parent for configs in (SHIPPED / "projects").glob("*/configs"))


def installed_projects() -> list[Path]:
    """The folders of packages that declare the entry point. They are located, not imported."""
    folders = []
    for entry in packages.entry_points(ENTRY_POINT):
        spec = importlib.util.find_spec(entry.module)
        if spec is None or not spec.submodule_search_locations:
            raise ConfigError(
                f"The entry point '{entry.name}' in {ENTRY_POINT} names '{entry.module}', which is not an installed "
                "package. Reinstall or uninstall the distribution that declares it."
            )
        folders.append(Path(next(iter(spec.submodule_search_locations))).resolve())
    return folders


def search_path(user_projects: Sequence[Path]) -> list[Path]:
    """Every `configs/` folder, the first to be searched first."""
    projects = [*user_projects, *installed_projects(), *shipped_projects(), SHIPPED]
    return [project / "configs" for project in dict.fromkeys(projects)]


def yaml_files(folder: Path) -> dict[str, Path]:
    files = sorted(folder.iterdir()) if folder.is_dir() else []
    return {path.stem: path for path in files if path.suffix.lower() in SUFFIXES and path != DEFAULTS}


def group_options(group: str, roots: Iterable[Path]) -> dict[str, Path]:
    options: dict[str, Path] = {}
    for root in roots:
        options = yaml_files(root / group) | options
    return options


def find_experiment(name: str, roots: Sequence[Path]) -> Path:
    """The file that `config=` means: a path, a run folder, a name, or `project/name`."""
    path = Path(name).expanduser()
    for candidate in (path, *(Path(f"{path}{suffix}") for suffix in SUFFIXES)):
        if candidate.is_file():
            return candidate.resolve()
    if (path / "config.yaml").is_file():
        return (path / "config.yaml").resolve()
    qualified = {f"{root.parent.name}/{stem}": file for root in roots for stem, file in yaml_files(root).items()}
    known = group_options("", roots)
    if found := known.get(name) or qualified.get(name):
        return found
    nearby = [str(path.parent / file.name) for file in yaml_files(path.parent).values()]
    raise ConfigError(f"config={name}: no such file or experiment. {suggest(name, [*known, *nearby])}")


@contextmanager
def importable(projects: Sequence[Path]) -> Iterator[None]:
    """Let `shapes.parts` be imported from the folder `shapes`, here and in spawned loader workers.

    The modules are forgotten afterwards, so that a later run in this process sees edits, or a namesake project.
    """
    path_before, modules_before = list(sys.path), set(sys.modules)
    resolvers_before = set(BaseContainer._resolvers)  # noqa: SLF001 - OmegaConf cannot list its resolvers.
    # Appended, so that a file that happens to lie beside a project hides no installed package.
    sys.path += [str(folder) for project in projects for folder in (project.parent, project)]
    importlib.invalidate_caches()
    try:
        yield
    finally:
        ours = {name for name, _ in _loaded_modules(projects)} | {project.name for project in projects}
        for name in set(sys.modules) - modules_before:
            if name.partition(".")[0] in ours and not _is_foreign(name, projects):
                del sys.modules[name]
        # OmegaConf refuses a name that it knows, so a module that registers a resolver could not be imported again.
        for name in BaseContainer._resolvers.keys() - resolvers_before:  # noqa: SLF001 - OmegaConf cannot list its resolvers.
            BaseContainer._resolvers.pop(name)  # noqa: SLF001 - OmegaConf cannot list its resolvers.
        sys.path[:] = path_before


def _is_foreign(name: str, projects: Sequence[Path]) -> bool:
    file = vars(sys.modules[name]).get("__file__")
    return bool(file) and not any(Path(str(file)).resolve().is_relative_to(project) for project in projects)


def _loaded_modules(projects: Sequence[Path]) -> Iterator[tuple[str, Path]]:
    """The imported modules that came from a project; not those of a virtual environment inside it."""
    for project in projects:
        tops = {project.name, *(entry.stem for entry in project.iterdir())} - {"framework"}
        for name in list(sys.modules):
            if name.partition(".")[0] in tops and (file := vars(sys.modules[name]).get("__file__")):
                path = Path(file).resolve()
                if (
                    path.is_relative_to(project)
                    and path.suffix == ".py"
                    and "site-packages" not in _below(path, project)
                ):
                    yield name, path


def _below(path: Path, project: Path) -> tuple[str, ...]:
    return path.relative_to(project).parts


def code_in_use(projects: Sequence[Path]) -> dict[str, str]:
    """A digest of each project file that has been imported, by `project/path`."""
    return {
        "/".join([project.name, *_below(path, project)]): _digest(path)
        for project in projects
        for _, path in _loaded_modules([project])
    }


def changed_code(recorded: dict[str, str], projects: Sequence[Path]) -> list[str]:
    """The files of an earlier `code_in_use` that now differ or are gone."""
    return [
        name
        for name, digest in sorted(recorded.items())
        if not any(_digest(project / name.partition("/")[2]) == digest for project in projects)
    ]


def _digest(path: Path) -> str:
    """Hash the parsed code, so that comments, layout and line endings do not count as a change."""
    try:
        return _digest_of_code(path.read_bytes())
    except (OSError, SyntaxError):
        return "unreadable"


@functools.lru_cache(maxsize=256)
def _digest_of_code(source: bytes) -> str:
    return hashlib.sha256(ast.unparse(ast.parse(source)).encode()).hexdigest()[:16]
