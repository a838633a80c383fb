"""How gradients are combined and state is gathered, and what must be undone."""
