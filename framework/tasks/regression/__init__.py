"""Predicting real numbers."""
