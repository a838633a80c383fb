"""Many runs from one grid: checked first, run here or on SLURM, and kept in one ledger."""
