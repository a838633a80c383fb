"""Reading CoNLL, tokens with tags, and texts with spans."""
