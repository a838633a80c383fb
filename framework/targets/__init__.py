"""Kinds of target: how labels become tensors."""
