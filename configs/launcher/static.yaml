# A fixed set of nodes, each started with its own node_rank
_target_: framework.launchers.Static
nnodes: ???
node_rank: ???
master_addr: ???       # The name or address of node 0.
master_port: ???
nproc_per_node: null   # The same on every node. null: one worker a visible GPU, else one.
