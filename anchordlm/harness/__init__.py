"""A backbone, with or without a policy, as a model of lm-evaluation-harness."""
