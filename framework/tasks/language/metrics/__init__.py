"""Metrics of language models and of generated texts."""
