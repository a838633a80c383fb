"""`lockstep report FOLDER...`"""

import argparse
import os
from pathlib import Path

from framework.errors import ConfigError
from framework.reports.pages import comparison_page, run_page, sweep_page
from framework.sweeps.ledger import SweepFolder
from framework.utils.console import log, screen_output
from framework.utils.files import RunFolder, write_text


def run(options: argparse.Namespace) -> None:
    if options.owns_process and not options.trust:
        # A config may name any repository of the hub, and the current folder may be the stranger's.
        os.environ |= {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "PYTHONSAFEPATH": "1"}
    named = [Path(name).expanduser().resolve() for name in options.runs]
    roots = list(dict.fromkeys(path.parent if path.is_file() else path for path in named))
    sweeps = [sweep for root in roots if (sweep := SweepFolder(root)).ledger.exists()]
    if sweeps and len(roots) > 1:
        raise ConfigError(f"{sweeps[0].root} is a sweep. Name it alone, or name runs from its trials/.")
    if options.split and (sweeps or len(roots) > 1):
        raise ConfigError("--split chooses the samples of one run, and a comparison shows none.")
    path = Path(options.to).expanduser().absolute() if options.to else (roots[0] if len(roots) == 1 else Path.cwd())
    path = path / "report.html" if path.is_dir() or not options.to else path
    if path.suffix.lower() not in (".html", ".htm"):
        raise ConfigError(f"--to: {path} is no folder, and its name does not end in .html.")
    with screen_output(is_main_process=True):
        if sweeps:
            page = sweep_page(sweeps[0])
        elif len(roots) > 1:
            page = comparison_page([RunFolder(root) for root in roots])
        else:
            page = run_page(RunFolder(roots[0]), options.split, options.trust)
        write_text(path, page)
        log.info(f"Wrote {path}")
