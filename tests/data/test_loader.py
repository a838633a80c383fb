import sys

SCRIPT = """
import os, time
from framework.data.loading.workers import WorkerPool

forks = []
os.register_at_fork(before=lambda: forks.append(1), after_in_child=lambda: len(forks) == 2 and time.sleep(100))
values = WorkerPool(None, 2, "fork", False).values(lambda worker, workers: range(worker, 7, workers))
print(list(values), len(forks))
"""


def test_a_worker_that_deadlocks_in_its_fork_is_replaced_and_nothing_is_lost(start):
    command = start(sys.executable, "-c", SCRIPT)
    assert command.expect(0, deadline=60).splitlines()[-1] == "[0, 1, 2, 3, 4, 5, 6] 4"
    command.assert_leaves_nothing()
