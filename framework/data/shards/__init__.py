"""Data in many large files: finding, indexing, ordering and reading them."""
