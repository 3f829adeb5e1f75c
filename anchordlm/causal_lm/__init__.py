"""Load left-to-right models and generate with them: policies, baselines and judges alike."""
