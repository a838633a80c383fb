"""Peak resident memory a rank for F1 and accuracy on a million rows of 25,000 classes, above a run on a thousand rows.

python tools/benchmarks/metrics_memory.py [key=value ...]
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

CONFIG = Path(__file__).parent / "workloads" / "configs" / "many_classes.yaml"
RANKS = 2
PEER = """
import resource, torch, torchmetrics
metric = torchmetrics.F1Score("multiclass", num_classes=25_000, average="macro")
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
metric.update(torch.randn(256, 25_000), torch.randint(25_000, (256,)))
print((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024)
"""


def peaks(*overrides: str) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        words = [f"config={CONFIG}", *overrides, f"launcher.nproc_per_node={RANKS}", f"env.save_dir={folder}"]
        subprocess.run([sys.executable, "-m", "framework", *words], check=True)
        return [float(Path(folder, f"peak-{rank}").read_text()) for rank in range(RANKS)]


if __name__ == "__main__":
    without = peaks("dataset.rows=1000", "metrics.f1=null", "metrics.accuracy=null")
    began = time.perf_counter()
    extra = [peak - base for peak, base in zip(peaks(*sys.argv[1:]), without, strict=True)]
    print(f"\nThe run took {time.perf_counter() - began:.0f} s. Without metrics, a rank has {max(without):.0f} MB.")
    peer = float(subprocess.run([sys.executable, "-c", PEER], check=True, capture_output=True).stdout)
    print(f"Above that: rank 0 {extra[0]:.0f} MB, others {max(extra[1:]):.0f} MB.")
    print(f"torchmetrics' F1 alone, on one micro-batch: {peer:.0f} MB. Ratio: {max(extra) / peer:.3f}")
