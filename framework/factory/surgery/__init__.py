"""Changes that a user's model needs before its first update."""
