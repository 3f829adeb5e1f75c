"""Policies, which propose anchors. This package runs, saves and loads them, and `training` trains them."""
