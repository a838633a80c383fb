# Nodes that come and go; all run the same command, and meet in the run folder
_target_: framework.launchers.Elastic
min_nodes: 1
max_nodes: ???
nproc_per_node: null   # The same on every node. null: one worker a visible GPU, else one.
max_restarts: 20       # Failures that a node sits out before it gives up.
