"""A backbone, with or without a policy, as a model of lm-evaluation-harness. docs/lm_eval.md is its manual."""
