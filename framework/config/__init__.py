"""Composition, validation and projects. Imports no torch."""
