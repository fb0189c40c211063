"""Results as text, Markdown and files."""
