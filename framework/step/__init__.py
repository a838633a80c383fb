"""One update: forward and backward passes, then the optimizers."""
