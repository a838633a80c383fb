"""Where a sweep's trials run: on this machine, or as SLURM jobs."""
