"""Writing values as `OmegaConf.to_yaml` does. That first builds a config of them, which is an eighth of a short run."""

from enum import Enum
from typing import Any

import yaml


class _Dumper(yaml.Dumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


def yaml_text(values: dict[str, Any]) -> str:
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
