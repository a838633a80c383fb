"""An elastic horovodrun on three hosts, one of which is killed."""

import random
import time
from contextlib import suppress

import psutil

from tests.support import runs
from tests.support.isolation import HOSTS
from tests.support.processes import BIN, TRAIN, Command, wait_until

SETTINGS = ["backend=horovod", "training.checkpoint_interval=5", "distributed.heartbeat_timeout=20"]
# What has to have happened, and the most seconds that may pass after it. The last two reach into the shutdown.
MOMENTS = {"the start": 4.0, "the preparation": 1.0, "an update": 0.1, "the last update": 0.6, "the end": 0.3}


def on_host(command, host):
    found = []
    for process in command.members():
        with suppress(psutil.Error):
            found += [process] * (process.environ().get("HOROVOD_HOSTNAME") == host)
    return found


def kill_host(command, host):
    victims = on_host(command, host)
    for process in victims:
        with suppress(psutil.Error):
            process.kill()
    return bool(victims)


def trial(isolated, folder, reference, seed):
    """Return what was done. Raise AssertionError if the job does not end with the right weights."""
    draw, run = random.Random(seed), folder / f"run-{seed}"
    host, update = draw.choice(HOSTS), draw.randint(1, 49)
    moment = draw.choice([*MOMENTS, "an update", "an update"])
    has_come = {
        "the start": lambda: on_host(command, host),
        "the preparation": lambda: runs.events(run, "prepare ended"),
        "an update": lambda: any(event["update"] >= update for event in runs.events(run, "update")),
        "the last update": lambda: any(event["update"] == 50 for event in runs.events(run, "update")),
        "the end": lambda: (run / "result.json").exists(),
    }[moment]
    slots = ",".join(f"{name}:1" for name in HOSTS)
    horovodrun = [BIN / "horovodrun", "-np", 3, "--min-np", 2, "-H", slots, "--network-interfaces", "lo"]
    words = [*isolated, *horovodrun, TRAIN, f"config={runs.NOISY}", f"env.save_dir={run}", *SETTINGS]
    command = Command(words, folder, {"LAB_EVENTS": runs.events_folder(run)})
    try:
        wait_until(has_come, explain=lambda: command.output)
        time.sleep(draw.uniform(0, MOMENTS[moment]))
        was_struck, struck_at = kill_host(command, host), time.time()
        code = command.wait()
        command.assert_leaves_nothing()
    finally:
        command.kill()
    assert runs.status(run)["state"] == "finished", command.output
    assert runs.gap(run, reference) <= 1e-5
    assert "terminate called" not in command.output, command.output
    again = [event for event in runs.events(run, "start") if event["world_size"] == 2]
    # horovodrun reports the victim's code unless it has formed a new round without it.
    assert code == 0 or (not again and "Exit code: 137" in command.output), command.output
    outcome = f"went on from update {again[0]['update']} after {again[0]['time'] - struck_at:.1f} s" if again else ""
    return f"{host} {'killed' if was_struck else 'had ended'} after {moment}: {outcome or 'the run had its result'}"
