"""A network namespace that has only loopback. Left alone, engines probe DNS and clouds' metadata addresses."""

import subprocess
from contextlib import contextmanager

from tests.support.processes import Command, wait_until

HOSTS = ["127.0.0.2", "127.0.0.3", "127.0.0.4"]
_VARIABLES = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": 0,
    "RAY_USAGE_STATS_ENABLED": 0,
    "PJRT_DEVICE": "CPU",
    "TPU_SKIP_MDS_QUERY": 1,
    "CPU_NUM_DEVICES": 2,
}


@contextmanager
def isolation(home):
    """Yield the words that run a command in it. Needs root."""
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    setup = ["ip link set lo up", *(f"ip address add {host}/8 dev lo" for host in HOSTS), "echo up", "sleep 1d"]
    holder = Command(["unshare", "--net", "sh", "-ec", "; ".join(setup)], home)
    try:
        wait_until(lambda: holder.output or holder.process.poll() is not None, 10)
        assert holder.output == "up\n", holder.output
        prefix = ["nsenter", f"--target={holder.process.pid}", "--net"]
        assert subprocess.check_output([*prefix, "ip", "-brief", "link", "show", "up"]).count(b"\n") == 1
        yield [*prefix, "env", f"HOME={home}", *(f"{name}={value}" for name, value in _VARIABLES.items())]
    finally:
        holder.kill()
