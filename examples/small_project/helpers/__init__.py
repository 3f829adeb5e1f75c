"""Small helpers, with their tests: the project of the tutorial."""
