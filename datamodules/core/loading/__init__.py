"""From a split's rows to batches, in order. Nothing here knows Lightning."""
