"""`lockstep verify config=...`"""

import argparse
import tempfile
import textwrap
from pathlib import Path

from framework.cli.arguments import split_experiment
from framework.config.composition.compose import compose
from framework.errors import ConfigError
from framework.utils.console import show_warnings
from framework.utils.imports import heavy_imports


def run(options: argparse.Namespace) -> int:
    if options.updates < 2 or options.workers < 2:
        raise ConfigError("--updates and --workers must each be at least 2.")
    config = compose(*split_experiment(options))
    show_warnings(config.warnings)

    with heavy_imports():
        from framework.launchers.processes.prefork import preforked_workers
        from framework.verify.checks import Verification
        from framework.verify.trials import one_thread

    findings = []
    with (
        one_thread(),
        preforked_workers(
            3 * options.workers * options.owns_process
        ) as preforked,  # For each start of several workers.
        tempfile.TemporaryDirectory(prefix="lockstep-verify-") as folder,
    ):
        verification = Verification(config, Path(folder), options.updates, options.workers, preforked)
        if backend := verification.replaced_backend:
            print(f"The trials use backend=auto in place of {backend}. They check the experiment alone.")
        if gpus := verification.too_few_gpus:
            print(f"The trials run on the CPU, since {options.workers} workers need a GPU each, and there is {gpus}.")
        if verification.has_fixed_order:
            print("Under training.deterministic=true, every bit must be the same on any number of processes.")
        print(f"Comparing {options.updates} updates. Gradients differ relative to their norm, weights absolutely.\n")
        print(f"{'check':28}{'gradients':>10}{'weights':>10}  verdict", flush=True)
        for finding in verification.findings():
            findings.append(finding)
            numbers = (finding.difference.gradients, finding.difference.weights) if finding.difference else ()
            figures = "".join(f"{number:>10.1e}" if number else f"{0:>10}" for number in numbers)
            print(f"{finding.check:28}{figures:20}  {finding.verdict}", flush=True)
    for finding in (finding for finding in findings if finding.cause):
        update = finding.difference and finding.difference.update
        print(f"\n{finding.verdict}: {finding.check}" + (f", first at update {update}" if update else ""))
        print(textwrap.fill(f"Likely cause: {finding.cause}", 100, initial_indent="  ", subsequent_indent="  "))
    failed = any(finding.verdict == "FAULT" for finding in findings)
    print("\nVerification failed." if failed else "\nVerification passed.")
    return int(failed)
