import threading

import torch

from framework.distributed.control.stacks import whereabouts


def test_a_heartbeat_asks_for_patience_while_torch_compiles_and_only_then():
    seen = []

    def compiler(graph, _):
        seen.append(whereabouts(threading.get_ident()))
        return graph.forward

    torch.compile(lambda values: values + 1, backend=compiler)(torch.zeros(1))
    assert [report["no_timeout"] for report in seen] == [True]
    assert not whereabouts(threading.get_ident())["no_timeout"]
