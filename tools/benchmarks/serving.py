"""The throughput of `lockstep serve` for many clients, with and without batching, and for one request at a time."""

import argparse
import csv
import http.client
import json
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import framework


def ask(port: int, texts: list[str]) -> list[list[float]]:
    connection, scores = http.client.HTTPConnection("127.0.0.1", port, timeout=60), []
    for text in texts:
        connection.request("POST", "/predict", json.dumps({"text": text}).encode())
        scores.append(json.load(connection.getresponse())["scores"])
    return scores


def measure(run: str, texts: list[str], clients: int, batch_size: int) -> tuple[float, list[list[float]]]:
    """Requests a second, and each text's scores."""
    command = [Path(sys.executable).with_name("lockstep"), "serve", run, "--port=0", f"--batch-size={batch_size}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server, ThreadPoolExecutor(clients) as pool:
        try:
            port = int(re.findall(r":(\d+):", server.stdout.readline())[0])
            ask(port, texts[:8])
            began = time.perf_counter()
            answers = list(pool.map(ask, [port] * clients, [texts[first::clients] for first in range(clients)]))
            rate = len(texts) / (time.perf_counter() - began)
        finally:
            server.terminate()
    return rate, [answers[number % clients][number // clients] for number in range(len(texts))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", help="a finished run of banking77")
    parser.add_argument("table", type=Path, help="a CSV file with a column `text`")
    parser.add_argument("--requests", type=int, default=1024)
    options = parser.parse_args()
    with options.table.open(encoding="utf-8", newline="") as file:
        texts = [row["text"] for row in csv.DictReader(file)]
    texts = texts[:: max(1, len(texts) // options.requests)][: options.requests]
    model = framework.load_model(options.run)
    expected, alone = [model.predict(text=text)["scores"] for text in texts], None
    print("| Clients | `--batch-size` | Requests a second | Ratio | Largest difference from `predict` |")
    for clients, batch_size in ((1, 32), (32, 1), (32, 32)):
        rate, scores = measure(options.run, texts, clients, batch_size)
        gap = max(abs(a - b) for pair in zip(scores, expected, strict=True) for a, b in zip(*pair, strict=True))
        alone = alone or rate
        print(f"| {clients} | {batch_size} | {rate:.0f} | {rate / alone:.2f} | {gap:.1e} |", flush=True)


if __name__ == "__main__":
    main()
