"""Hooks into the loop, and the shipped callbacks and loggers."""
