"""Rules for the source that ruff's SLF001 cannot see."""

import ast
import re

from tests.support.processes import ROOT

SOURCES = {path.relative_to(ROOT): path.read_text(encoding="utf-8") for path in (ROOT / "framework").rglob("*.py")}


def test_no_private_name_is_imported_or_looked_up_in_another_module():
    owners = {}
    for path, text in SOURCES.items():
        for name in re.findall(r"(?:def |self\.|^ +)(_[a-z]\w*)(?=[(:]| =)", text, re.MULTILINE):
            owners.setdefault(name, set()).add(path)
    found = []
    for path, text in SOURCES.items():
        for statement in re.findall(r"^ *(from framework\S* import (?:\([^)]*\)|.*))", text, re.MULTILINE):
            found += [
                f"{path}: {own.name}" for own in ast.parse(statement).body[0].names if re.match("_[^_]", own.name)
            ]
        for name in re.findall(r'(?:attr\([^"\n]*|\.ask\()"(_[a-z]\w*)"', text):
            if name not in ("_modules", "_fields") and path not in owners.get(name, {path}):  # Those are not ours.
                found.append(f"{path}: {name}")
    assert not found


def test_nothing_depends_on_the_name_of_one_of_our_modules():
    assert not [path for path, text in SOURCES.items() if re.search(r'__module__.*["\']framework\b', text)]
