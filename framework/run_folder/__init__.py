"""What a run folder says about its run, and who may write to it. Imports no torch."""
