"""Starting the lab's experiment as a command, and what must hold under every launch form."""

from tests.support import runs
from tests.support.processes import TRAIN, wait_until


def lab_command(start, run, *overrides, program=(TRAIN,), fault="", env=None):
    variables = {"LAB_EVENTS": runs.events_folder(run), "LAB_FAULT": fault, **(env or {})}
    return start(*program, f"config={runs.NOISY}", f"env.save_dir={run}", *overrides, env=variables)


def await_update(run, update, command, since=0.0, world_size=None):
    def reached():
        assert command.process.poll() is None, command.output
        made = [event for event in runs.events(run, "update") if event["time"] > since and event["update"] >= update]
        return next((event for event in made if world_size in (None, event["world_size"])), None)

    return wait_until(reached, explain=lambda: command.output)


def assert_prepared_once(run, world_size):
    """Also: each rank loaded only after that, one pid a rank ran the loop, and the run finished."""
    assert [event["rank"] for event in runs.events(run, "prepare began")] == [0]
    (prepared,) = runs.events(run, "prepare ended")
    loads = runs.events(run, "load")
    assert {event["rank"] for event in loads} == set(range(world_size))
    assert min(event["time"] for event in loads) > prepared["time"]
    loopers = {(event["rank"], event["pid"]) for event in runs.events(run, "update")}
    assert sorted(rank for rank, _ in loopers) == list(range(world_size))
    assert len({pid for _, pid in loopers}) == world_size
    assert (runs.status(run)["state"], runs.status(run)["world_size"]) == ("finished", world_size)
