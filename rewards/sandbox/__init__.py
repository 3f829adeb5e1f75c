"""Where model-written code runs. docs/rewards.md says what it limits, and what it does not."""
