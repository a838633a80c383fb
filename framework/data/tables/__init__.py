"""Annotations of any origin as one kind of table: checked and cached by one rank, and mapped into memory by all."""
