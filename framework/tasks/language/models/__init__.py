"""Models that generate text, and how their loss is computed."""
