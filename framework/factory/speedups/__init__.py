"""Choices that make a run faster."""
