"""Classifying video clips."""
