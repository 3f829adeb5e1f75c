"""Arms, statistics and result files."""
