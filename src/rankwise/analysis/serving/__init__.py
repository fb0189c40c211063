"""Answers for an inference server: how long its steps take, where they go, and what makes the slow ones slow."""
