"""Which side each group is on."""
