"""Pages that need no network. Python supplies the data and the text; the scripts beside this file draw them."""
