"""Evaluation: run a policy and its controls on held-out tasks, and test the differences."""
