"""What the CPU kernels stand on: vectors for Numba, and torch's own threads."""
