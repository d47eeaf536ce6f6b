"""One file for each model family whose groups share their prompt."""
