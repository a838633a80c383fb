"""After an upgrade, the same command may give other settings for the trials that a sweep has already."""

import framework
from framework.config import recorded, run_hash
from framework.config.older_runs import differs_only_in_shipped_values
from framework.config.resolved import Config
from framework.errors import ConfigError, abridge
from framework.sweeps.ledger import Ledger, SweepFolder, Trial, text_of
from framework.sweeps.planning import Planned


def older_trials(ledger: Ledger) -> list[Trial]:
    return [trial for trial in ledger.trials if trial.release != framework.__version__]


def adopt_older_trials(ledger: Ledger, trials: list[Planned], folder: SweepFolder) -> list[Trial]:
    """Give today's settings to each trial of another release that is among the planned ones, and return those."""
    older, adopted = older_trials(ledger), []
    known = {run_hash.full_digest(trial.settings) for trial in ledger.trials if trial.release == framework.__version__}
    for planned in trials if older else ():
        if run_hash.full_digest(planned.settings) in known:
            continue
        alike = [trial for trial in older if _has_values_of(trial, planned)]
        same = next((trial for trial in alike if not recorded.differences(_record_of(trial), planned.config)), None)
        if same:
            same.settings, same.release = planned.settings, framework.__version__
            adopted.append(same)
            older.remove(same)
            continue
        for trial in alike:
            if differs_only_in_shipped_values(_record_of(trial), planned.config):
                raise _refusal(trial, planned, folder)
    return adopted


def with_older_defaults(config: Config, trial: Trial, ledger: Ledger) -> Config:
    """A trial that joins those of an earlier release gets their defaults, so that it can be compared with them."""
    older = next((own for own in (trial, *ledger.trials) if own.filled and own.study == trial.study), None)
    return config.with_settled(recorded.recalled_values(_record_of(older), config)) if older else config


def _has_values_of(trial: Trial, planned: Planned) -> bool:
    """Keys that leave the result alone, such as backends, are no part of `differences`, but tell trials apart."""
    runtime = [key for key in {*trial.settings, *planned.settings} if run_hash.is_runtime_setting(key)]
    shared = trial.values.keys() & planned.values.keys()
    return all(trial.settings.get(key) == planned.settings.get(key) for key in runtime) and all(
        trial.values[key] == planned.values[key] for key in shared
    )


def _record_of(trial: Trial) -> dict[str, object]:
    settings = {key: value for key, value in trial.settings.items() if not run_hash.is_runtime_setting(key)}
    return {"settings": settings, "filled": trial.filled}


def _refusal(trial: Trial, planned: Planned, folder: SweepFolder) -> ConfigError:
    changed = recorded.differences(_record_of(trial), planned.config)
    before = [f"{key}={text_of(value)}" for key, (value, _) in changed.items()]
    return ConfigError(
        f"{folder.root} holds this sweep as Lockstep {trial.release} began it, with {abridge(before, 8)}.\n"
        "To continue it, set those keys in the command. To start anew, name another --folder."
    )
