"""Readers that give the records of a file or of data in Python, one at a time."""
