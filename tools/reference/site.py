"""A hook of MkDocs: the README is the site's home page, and the changelog is a page too."""

import re
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files

ROOT = Path(__file__).resolve().parents[2]
PAGES = {"README.md": "index.md", "CHANGELOG.md": "changelog.md"}


def on_files(files: Files, config: Any) -> Files:
    for source, page in PAGES.items():
        text = re.sub(r"\[([^\]]*)\]\((?!http|#)([^)]*)\)", _within_site, (ROOT / source).read_text())
        files.append(File.generated(config, page, content=text))
    return files


def _within_site(link: re.Match[str]) -> str:
    """The site's root is docs/. A link to another file of the repository becomes plain text."""
    label, target = link.groups()
    if target.startswith("docs/") or target in PAGES:
        return f"[{label}]({PAGES.get(target) or target.removeprefix('docs/')})"
    return label
