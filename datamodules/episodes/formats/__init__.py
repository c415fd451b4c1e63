"""One reader a format. Each yields the `Episode`s of one file or folder."""
