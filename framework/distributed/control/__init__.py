"""Barriers, heartbeats and failures, over plain sockets. Imports no torch."""
