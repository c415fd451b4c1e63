"""Robot recordings: one model of an episode, and one reader a format."""
