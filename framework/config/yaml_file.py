"""Reading one YAML file with the line of every key, and writing values as YAML."""

import copy
import functools
import io
import re
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from framework.errors import ConfigError

MAX_BYTES = 1_000_000
MAX_DEPTH = 32
MAX_VALUES = 100_000  # With aliases expanded.


@dataclass(frozen=True)
class YamlFile:
    path: Path
    content: Any  # A dict or, for an option, also a list.
    lines: dict[str, int]  # Dotted key -> line number.
    package: str | None  # From Hydra's `# @package` header.

    def place(self, key: str) -> str:
        return f"{self.path}:{self.lines[key]}" if key in self.lines else str(self.path)

    def as_primary(self) -> "YamlFile":
        if not isinstance(self.content, dict):
            raise ConfigError(f"{self.place('0')}: expected lines of the form 'key: value'.")
        return self


def read_yaml(path: Path) -> YamlFile:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"{path}: cannot be read: {error.strerror}.") from None
    if len(raw) > MAX_BYTES:
        raise ConfigError(f"{path}: a config may hold {MAX_BYTES:,} bytes at most. Keep data in a file of its own.")
    return copy.deepcopy(_parse(path, raw))


@functools.lru_cache(maxsize=256)  # A quarter of a short run's time, for a program that makes many.
def _parse(path: Path, raw: bytes) -> YamlFile:
    try:
        _check_size(path, raw)
        root = yaml.compose(raw, yaml.SafeLoader)
        if root is None:
            return YamlFile(path, {}, {}, None)
        if not isinstance(root, yaml.MappingNode | yaml.SequenceNode):
            raise ConfigError(f"{path}:{root.start_mark.line + 1}: expected lines of the form 'key: value'.")
        lines = _key_lines(path, root, "")
        # OmegaConf's reader, unlike plain YAML 1.1, takes 1e-4 for a number.
        content: Any = OmegaConf.to_container(OmegaConf.load(io.BytesIO(raw)))
    except yaml.MarkedYAMLError as error:
        raise ConfigError(_syntax_message(path, error)) from None
    except yaml.reader.ReaderError as error:
        line = raw[: error.position].count(b"\n") + 1
        raise ConfigError(f"{path}:{line}: cannot be read as text ({error.reason}). Save the file as UTF-8.") from None
    except OmegaConfBaseException as error:
        key = str(error.full_key)
        raise ConfigError(f"{path}:{lines.get(key, 1)}: {key}: {str(error).splitlines()[0]}") from None
    header = re.search(rb"^(?:\xef\xbb\xbf)?#\s*@package\s+(\S+)", raw, re.MULTILINE)
    return YamlFile(path, content, lines, header[1].decode() if header else None)


def _check_size(path: Path, raw: bytes) -> None:
    """Count on the stream of events, before anything recurses or expands an alias."""
    values = 0
    sizes: dict[str | None, int] = {}
    opened: list[tuple[str | None, int]] = []
    for event in yaml.parse(raw, yaml.SafeLoader):
        values += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, values))
            sizes[event.anchor] = MAX_VALUES  # An alias inside its own anchor has no end.
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = opened.pop()
            sizes[anchor] = values - start
        if len(opened) > MAX_DEPTH or values > MAX_VALUES:
            assert event.start_mark
            raise ConfigError(
                f"{path}:{event.start_mark.line + 1}: a config may nest {MAX_DEPTH} levels and hold "
                f"{MAX_VALUES:,} values at most. Keep data in a file of its own."
            )


def _key_lines(path: Path, node: yaml.Node, prefix: str) -> dict[str, int]:
    lines: dict[str, int] = {}
    if isinstance(node, yaml.MappingNode):
        children = [(str(key.value), key, value) for key, value in node.value]
    elif isinstance(node, yaml.SequenceNode):
        children = [(str(index), item, item) for index, item in enumerate(node.value)]
    else:
        return lines
    for name, marked, value in children:
        key, line = prefix + name, marked.start_mark.line + 1
        if key in lines:
            raise ConfigError(f"{path}:{line}: duplicate key '{key}', first set on line {lines[key]}. Keep one.")
        lines[key] = line
        lines.update(_key_lines(path, value, key + "."))
    return lines


def _syntax_message(path: Path, error: yaml.MarkedYAMLError) -> str:
    mark = error.problem_mark or error.context_mark
    place = f"{path}:{mark.line + 1}" if mark else str(path)
    problem = error.problem or ""
    if r"'\t'" in problem:
        return f"{place}: a tab, which YAML does not allow here. Use spaces."
    if "double-quoted" in (error.context or "") and "escape" in problem:
        return f"{place}: a backslash inside double quotes starts an escape. Use single quotes."
    began = f" ({error.context}, from line {error.context_mark.line + 1})" if error.context_mark else ""
    return f"{place}: not valid YAML: {problem}{began}. Check the indentation, quotes and brackets."


class _Dumper(yaml.Dumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


def yaml_text(values: dict[str, Any]) -> str:
    """Write what `OmegaConf.to_yaml` would. That builds a config first, which takes an eighth of a short run."""
    return yaml.dump(values, Dumper=_Dumper, default_flow_style=False, allow_unicode=True, sort_keys=False)


def _represent_text(dumper: yaml.Dumper, text: str) -> yaml.ScalarNode:
    """PyYAML quotes only what it would misread itself. Other readers take 1e-4 for a number, and y for true."""
    needs_quotes = text in ("y", "Y", "n", "N") or _is_number(text)
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, style="'" if needs_quotes else None)


def _is_number(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True


_Dumper.add_representer(str, _represent_text)
_Dumper.add_representer(tuple, _Dumper.represent_list)
_Dumper.add_multi_representer(Enum, lambda dumper, member: _represent_text(dumper, member.name))
