"""The prompts and rewards of the recipe sentiment_cpu."""
