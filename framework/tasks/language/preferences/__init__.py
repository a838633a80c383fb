"""Learning from pairs of a chosen and a rejected reply."""
