"""Sharding rules by category: the table, what follows from it, and its proof."""
