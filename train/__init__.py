"""A reference model for each source, and the `datamodules` command."""
