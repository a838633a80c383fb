"""From an image, a text or a file of features to the entries of an item."""
