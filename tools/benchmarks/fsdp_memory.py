"""Peak resident memory a rank, FSDP beside DDP: four CPU ranks, AdamW, through the last save and the export.

python tools/benchmarks/fsdp_memory.py [key=value ...]
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

CONFIG = Path(__file__).parent / "workloads" / "configs" / "wide.yaml"
RANKS = 4
FSDP = ["backend=fsdp", "backend.shard_modules=['blocks.*']"]
CASES = {"ddp": ["backend=ddp"], "fsdp": FSDP, "fsdp, meta_init": [*FSDP, "training.meta_init=true"]}


def peaks(*overrides: str) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        words = [f"config={CONFIG}", *overrides, f"launcher.nproc_per_node={RANKS}", f"env.save_dir={folder}"]
        subprocess.run([sys.executable, "-m", "framework", *words], check=True)
        return [float(Path(folder, f"peak-{rank}").read_text()) for rank in range(RANKS)]


if __name__ == "__main__":
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "131072"  # So that a freed tensor leaves the resident set.
    imports = min(peaks("model.width=8"))
    measured = {
        name: [peak - imports for peak in peaks(*overrides, *sys.argv[1:])] for name, overrides in CASES.items()
    }
    print(f"\nMB above the {imports:.0f} MB of a tiny model's rank:")
    for name, ranks in measured.items():
        ratio = max(ranks) / max(measured["ddp"])
        print(f"{name:16} rank 0: {ranks[0]:5.0f}   others: {max(ranks[1:]):5.0f}   largest against ddp: {ratio:.2f}")
