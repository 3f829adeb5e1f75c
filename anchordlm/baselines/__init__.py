"""Models that write from left to right, or behind an API, graded as backbones are."""
