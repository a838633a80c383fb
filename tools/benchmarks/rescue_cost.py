"""What keeping the last update's state costs two ranks: the time in that code, as a share of the updates' time."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

WORKLOADS = Path(__file__).parent / "workloads"
DIGITS = ["config=digits", "training.micro_batch_size=null", "training.max_epochs=null"]
CASES = {
    "MLP on digits": ([*DIGITS, "model=mlp", "model.dropout=0"], 3000),
    "Convnet with BatchNorm on digits": ([*DIGITS, "model.batch_norm=true"], 1000),
    "Wide MLP": ([f"config={WORKLOADS / 'configs' / 'wide.yaml'}", "model.width=1024", "callbacks=null"], 30),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1, help="of the number of updates")
    parser.add_argument("--cases", type=int, default=len(CASES), help="only the first so many")
    options = parser.parse_args()
    print("| Workload | An update, ms | Keeping its state, µs | Share | Bytes kept | Bytes of the model |")
    for name, (words, updates) in list(CASES.items())[: options.cases]:
        with tempfile.TemporaryDirectory() as run:
            words = [
                *words,
                f"training.max_updates={max(5, int(options.scale * updates))}",
                "launcher.nproc_per_node=2",
            ]
            words += [f"env.user_dir={WORKLOADS}", "callbacks.cost={_target_:workloads.parts.RescueCost}"]
            words += [
                "training.evaluation_interval=1000000",
                "training.checkpoint_interval=null",
                f"env.save_dir={run}",
            ]
            subprocess.run([sys.executable, "-m", "framework", *words], check=True, capture_output=True)
            print(f"| {name} | {Path(run, 'cost').read_text()} |", flush=True)
