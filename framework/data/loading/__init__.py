"""From a split to each rank's micro-batches."""
