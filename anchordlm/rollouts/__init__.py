"""Rollouts: propose anchors, denoise around them, and grade the result."""
