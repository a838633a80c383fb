"""What is refused before training, because it would fail later or give a wrong result."""
