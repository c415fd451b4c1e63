"""A DataModule around a dataset that the user already has."""
