"""Saving and loading: checkpoints, weights and the exported model."""
