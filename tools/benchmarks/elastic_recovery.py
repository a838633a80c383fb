"""Seconds from killing one of three nodes to the survivors' next update, beside torchrun. Needs root, for test hosts.

python tools/benchmarks/elastic_recovery.py [CASE ...]
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.support.processes import BIN, ROOT, TRAIN, Command, wait_until

CLUSTER = ROOT / "tools" / "slurm-cluster"
WORKLOADS = Path(__file__).resolve().parent / "workloads"
HOSTS = ("login", "node1", "node2")
GIVE_UP = 90

TORCHRUN = [BIN / "torchrun", "--nnodes=1:3", "--nproc-per-node=1", "--max-restarts=9", "--rdzv-backend=c10d"]
TORCHRUN += ["--rdzv-endpoint=login:29400", "--rdzv-id=benchmark"]
TUNED = "--rdzv-conf=keep_alive_interval=1,keep_alive_max_attempt=3,last_call_timeout=2"
LOCKSTEP = [TRAIN, f"config={WORKLOADS / 'configs' / 'endless.yaml'}", "launcher=elastic", "launcher.max_nodes=3"]
CASES = {
    "lockstep": (LOCKSTEP, {}),
    "torchrun": ([*TORCHRUN, WORKLOADS / "plain_ddp.py"], {}),
    "torchrun, tuned": ([*TORCHRUN, TUNED, WORKLOADS / "plain_ddp.py"], {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": 1}),
}


def recovery(cluster: str, case: str, victim: str) -> float | None:
    command, env = CASES[case]
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "updates")
        log.touch()

        def updates(world_size: int, since: float) -> list[float]:
            rows = [line.split() for line in log.read_text().split("\n")[:-1]]
            return [float(moment) for moment, size in rows if int(size) == world_size and float(moment) > since]

        env = {**env, "UPDATE_LOG": log, "OMP_NUM_THREADS": 1, "TMPDIR": folder}
        nodes = {host: Command([CLUSTER, "on-host", cluster, host, *command], folder, env) for host in HOSTS}
        try:
            wait_until(lambda: len(updates(3, 0)) >= 75, 200)
            killed_at = time.time()
            nodes.pop(victim).kill()
            while not updates(2, killed_at):
                if time.time() - killed_at > GIVE_UP or all(node.process.poll() is not None for node in nodes.values()):
                    return None
                time.sleep(0.1)
            return updates(2, killed_at)[0] - killed_at
        finally:
            for node in nodes.values():
                node.kill()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir="/tmp") as cluster:
        subprocess.run([CLUSTER, "up", cluster], check=True, stdout=subprocess.DEVNULL)
        try:
            for victim in ("node2", "login"):
                times = {case: recovery(cluster, case, victim) for case in sys.argv[1:] or CASES}
                for case, seconds in times.items():
                    ratio = (
                        f"  ({seconds / times['lockstep']:.1f} x lockstep)" if seconds and times.get("lockstep") else ""
                    )
                    shown = f"{seconds:.1f} s" if seconds else "did not recover"
                    print(
                        f"{'first' if victim == 'login' else 'last'} node killed, {case:16} {shown}{ratio}", flush=True
                    )
        finally:
            subprocess.run([CLUSTER, "down", cluster], check=True)
