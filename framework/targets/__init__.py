"""Kinds of target: how labels become tensors, and scores become predictions."""
