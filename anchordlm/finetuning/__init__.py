"""Objectives that update a backbone."""
