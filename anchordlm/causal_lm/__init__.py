"""Left-to-right models, which serve as policies, baselines and judges."""
