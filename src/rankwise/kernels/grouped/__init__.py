"""Matrix products for groups of rows, as in a mixture of experts."""
