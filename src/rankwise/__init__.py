"""Find what slows a distributed PyTorch job."""

__version__ = "0.1.0"
