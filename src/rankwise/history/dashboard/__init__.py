"""The dashboard, as a server and as a static site."""
