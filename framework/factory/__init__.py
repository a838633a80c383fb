"""From a checked config to objects."""
