"""Propose, denoise and grade."""
