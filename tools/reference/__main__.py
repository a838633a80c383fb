"""Writes docs/reference.md and docs/reference/ from the docstrings, the defaults and the commands' help.

python -m tools.reference
"""

from tools.reference.pages import DOCS, pages

written = pages()
for stale in (DOCS / "reference").glob("*.md"):
    stale.unlink()
for name, text in written.items():
    (DOCS / name).parent.mkdir(exist_ok=True)
    (DOCS / name).write_text(text)
