"""Learning from rewards, by group relative policy optimisation."""
