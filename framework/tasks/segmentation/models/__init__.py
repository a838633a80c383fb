"""The models that give each pixel a score for each class."""
