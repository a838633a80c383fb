"""Predicting one class, several classes, or the answer to a question about a picture."""
