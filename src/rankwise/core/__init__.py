"""Small pieces that every other package shares."""
