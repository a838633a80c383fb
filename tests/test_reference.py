"""The generated reference is complete and current, and the site builds."""

import json
import re
import sys
from dataclasses import dataclass, field
from typing import Literal

import pytest
from pydantic import PositiveInt

from framework.public import PUBLIC
from tests.support.processes import ROOT
from tools.reference.names import entry
from tools.reference.pages import DOCS, pages


def test_the_reference_is_current_and_has_every_public_name():
    written = {str(path.relative_to(DOCS)): path.read_text() for path in DOCS.glob("reference/*.md")}
    written["reference.md"] = (DOCS / "reference.md").read_text()
    assert written == pages(), "Run `make docs`, and commit what it changes."
    listed = set(re.findall(r"(?m)^`(framework\.[\w.]+)`", "".join(written.values())))
    assert listed == {f"{module}.{name}" for module in PUBLIC for name in PUBLIC[module]}


@dataclass
class Part:
    """Does a thing.

    Args:
        size: How large
            it is.
        kinds: Which kinds.
        marks: What divides them.
    """

    __module__ = "framework.parts"

    size: PositiveInt | None
    kinds: list[Literal["a", "b"]] = field(default_factory=list)
    marks: str = ",|"


def test_an_entry_gives_each_arguments_type_default_and_meaning_and_refuses_a_gap():
    assert entry("framework.parts.Part", Part, ["part=one"], False).splitlines()[-3:] == [
        "| `size` | int or null | no default | How large it is. |",
        "| `kinds` | list of (`a` or `b`) | `[]` | Which kinds. |",
        "| `marks` | str | <code>,&#124;</code> | What divides them. |",
    ]

    @dataclass
    class Larger(Part):
        """Does more."""

        depth: int = 1

    with pytest.raises(LookupError, match="lacks depth"):
        entry("framework.parts.Larger", Larger, [], False)


@pytest.mark.slow
def test_the_site_builds_with_no_broken_link_and_its_search_knows_the_usual_words(start, tmp_path):
    command = start(
        sys.executable, "-m", "mkdocs", "build", "--config-file", ROOT / "mkdocs.yml", "--site-dir", tmp_path / "site"
    )
    command.expect(0)
    titles = [
        item["title"].lower() for item in json.loads((tmp_path / "site/search/search_index.json").read_text())["docs"]
    ]
    for words in ("gradient accumulation", "mixed precision", "gradient checkpointing", "multi-gpu"):
        assert any(words in title for title in titles), words
