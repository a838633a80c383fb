"""Starting a run, from the command line or from Python."""

from framework.config.composition.compose import Experiment, compose
from framework.config.composition.overrides import Overrides
from framework.config.resolved import Config
from framework.factory.components import Components, experiment_scope
from framework.launchers.processes.prefork import PreforkedWorker, prefork_count, preforked_workers
from framework.records.result import Result
from framework.utils.console import screen_output
from framework.utils.imports import heavy_imports, import_training_libraries


def train(config: Experiment, overrides: Overrides = ()) -> Result:
    """Do what `train config=CONFIG OVERRIDES...` does, and return the result.

    `config` is a name, a path or a dict. `overrides` is a list such as ["optimizer.lr=0.1"], or a dict by dotted key.
    """
    return start(compose(config, overrides))


def start(config: Config, preforked: list[PreforkedWorker] | None = None, owns_process: bool = False) -> Result:
    with experiment_scope(config), screen_output(is_main_process=not config.quiet):
        components = Components(config)
        if owns_process and config.settings.run_type == "train" and components["launcher"].path.endswith(".Local"):
            with heavy_imports():  # This process may be a worker, and would else pay for them again when it exits.
                import_training_libraries()
        result: Result = (
            components["launcher"].build().launch(config, components, [] if preforked is None else preforked)
        )
        return result


def start_as_command(config: Config) -> Result:
    """In a process that is ours and has imported none of the user's code, so that workers can be forked from it."""
    with preforked_workers(prefork_count(config)) as preforked:
        return start(config, preforked, owns_process=True)
