"""What every source shares: splits, the schedule, the loader, the cache and the base DataModule."""
