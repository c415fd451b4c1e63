"""Where data lies: paths and URLs, mapped files and the cache."""
