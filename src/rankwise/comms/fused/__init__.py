"""An all-reduce with the bias added once."""
