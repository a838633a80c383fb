"""A pass over a split: metrics, predictions and diagnostics."""
