"""Starts the `datamodules` command, also in a project that has a `train` or `transforms` module of its own."""
