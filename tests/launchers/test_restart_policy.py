from framework.errors import Failure
from framework.launchers.membership.restarts import RestartPolicy


def restarts(policy, *failures):
    return [policy.refusal(Failure(kind, 0, host, update, "")) is None for kind, host, update in failures]


def test_an_error_that_repeats_at_one_update_ends_the_job_on_whichever_host():
    assert restarts(RestartPolicy(20), ("error", "a", 7), ("error", "a", 9), ("error", "b", 7)) == [True, True, False]


def test_a_rank_that_keeps_dying_at_one_update_ends_the_job():
    assert restarts(RestartPolicy(20), *[("lost", "a", 7)] * 3) == [True, True, False]


def test_nodes_lost_during_recovery_only_use_up_restarts():
    assert restarts(RestartPolicy(4), *[("lost", "a", None)] * 5) == [True] * 4 + [False]
