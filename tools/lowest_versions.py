"""Print Lockstep's dependencies, and those of the named extras, each pinned to its lower bound.

python tools/lowest_versions.py serve onnx > lowest.txt
"""

import sys
import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import Version


def main(extras: list[str]) -> None:
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    lines = project["dependencies"] + [line for extra in extras for line in project["optional-dependencies"][extra]]
    bounds: dict[str, list[Version]] = {}
    for requirement in map(Requirement, lines):
        for limit in requirement.specifier:
            if limit.operator in (">=", "=="):
                bounds.setdefault(requirement.name, []).append(Version(limit.version))
    for name, versions in bounds.items():
        print(f"{name}=={max(versions)}")


if __name__ == "__main__":
    main(sys.argv[1:])
