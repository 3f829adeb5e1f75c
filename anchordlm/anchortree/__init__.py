"""Syntax tree -> token weights."""
