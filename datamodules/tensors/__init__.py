"""Pure tensor functions that work on any device, and the memory that they write to."""
