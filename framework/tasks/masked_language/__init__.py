"""Masked language modelling: adapting an encoder to plain texts, and filling in the masks of a text."""
