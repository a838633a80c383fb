"""Loggers for experiment trackers. A process of its own uploads what the run folder holds."""
