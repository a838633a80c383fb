"""Tables in which every column is an input: finding each one's kind, and turning cells into tensors."""
