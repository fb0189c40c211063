"""`rankwise memory`: what holds the memory, why it ran out, and what a fix would save."""
