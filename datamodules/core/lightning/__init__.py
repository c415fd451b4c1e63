"""The base DataModule, and everything that depends on how Lightning works."""
