"""Recipes: their schema, and how files and overrides are read."""
