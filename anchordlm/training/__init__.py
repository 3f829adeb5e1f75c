"""The trainers. Each takes its own settings, and none sees a recipe."""
