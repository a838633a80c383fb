"""When an elastic job's next round begins, and with whom."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from time import monotonic

import pytest

from framework.launchers.membership.rendezvous import Rendezvous, Sighting, choose_members

NEW, BACK, BLAMES_C = Sighting(0, 0, None), Sighting(0, 4, None), Sighting(0, 4, "c")


def inside(age):
    return Sighting(age, None, None)


@pytest.mark.parametrize(
    ("nodes", "chosen"),
    [
        ({"a": BACK, "b": BACK, "c": BACK}, "abc"),
        ({"a": BACK, "b": BACK}, "ab"),  # c has said goodbye.
        ({"a": BLAMES_C, "b": BACK, "c": inside(1.1)}, "ab"),
        ({"a": BLAMES_C, "b": BACK, "c": inside(0.2)}, None),  # Only its worker has died.
        ({"a": BLAMES_C, "b": inside(1.1), "c": inside(9)}, None),  # b may be saving, on a busy machine.
        ({"a": BACK, "b": BACK, "c": inside(3.1)}, "ab"),
        ({"a": BACK, "b": BACK, "c": Sighting(0, 3, None)}, None),  # It has not seen round 4 yet.
        ({"a": BACK}, None),  # Too few.
        ({"0": NEW, "1": NEW, "b": BACK, "c": BACK}, "0bc"),  # No member gives way to a spare.
        ({"0": NEW, "1": NEW, "a": inside(0), "b": inside(0), "c": inside(0)}, None),
        ({"0": NEW, "1": NEW, "a": inside(99)}, None),  # A new job waits for its last call.
        ({"0": NEW, "1": NEW, "2": NEW, "a": Sighting(99, 4, None)}, "012"),
    ],
)
def test_who_is_waited_for(nodes, chosen):
    assert choose_members(4, list("abc"), nodes, (2, 3), is_last_call=False) == (chosen and list(chosen))


def test_nodes_that_race_agree_on_each_round(tmp_path):
    with ExitStack() as stack, ThreadPoolExecutor(8) as threads:
        nodes = [stack.enter_context(closing(Rendezvous(tmp_path, 8, 8, 2))) for _ in range(8)]
        deadline, addresses = monotonic() + 60, set()
        for _ in range(12):
            rounds = list(threads.map(lambda node: node.next_round(lambda: monotonic() < deadline, None), nodes))
            assert sorted(topology.rank for own in rounds for topology in own.topologies) == list(range(16))
            (address,) = {own.address for own in rounds}
            addresses.add(address)
    assert len(addresses) == 12
    assert not list((tmp_path / "elastic-nodes").iterdir())


def test_the_last_node_of_a_finished_run_clears_up_after_a_lost_one_too(tmp_path):
    first, last, lost = (Rendezvous(tmp_path, 1, 3, 1) for _ in range(3))
    first.close()
    lost.close()
    lost._announce(None, None)
    os.utime(tmp_path / "elastic-nodes" / lost._name, (0, 0))
    first.remove()
    assert last.next_round(lambda: True, None)
    last.close()
    last.remove()
    assert not list(tmp_path.iterdir())
