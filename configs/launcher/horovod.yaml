# horovodrun starts the workers, on this machine or over ssh
_target_: framework.launchers.Horovod
workers: null            # null: every slot of `hosts`; without those, one a visible GPU, else one.
hosts: null              # Slots by host, such as {node1: 4, node2: 4}.
min_workers: null        # Makes the job elastic: it goes on while this many remain.
discovery_script: null   # In place of hosts: prints a line of host:slots for each host that may be used now.
arguments: []            # More words for horovodrun, such as [--network-interfaces=eth0].
