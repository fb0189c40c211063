"""A store's files, the rows in them, and who may see those."""
