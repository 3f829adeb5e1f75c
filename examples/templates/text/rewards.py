"""Replace `reward` with your own function. One written for TRL's GRPOTrainer works unchanged."""

import re

SIGNS = {
    "colour": r"\b(red|orange|yellow|green|blue|purple|pink|brown|black|white|gr[ae]y)\b",
    "price": r"\$ ?\d|\b(cheap|expensive|dollars)\b",
    "age": r"\b(old|ancient|years|century|1\d{3}s?)\b",
}


def reward(completions, topic, **kwargs):
    """Return a number for each completion. Higher is better. Partial credit helps the policy to learn.

    A completion is a string or, if the prompt is a chat, a list with one message.
    `prompts` and each column of tasks.jsonl, such as `topic`, arrive as lists.
    """
    return [score(text, wanted) for text, wanted in zip(completions, topic, strict=True)]


def score(text, topic):
    """Give 0 to text that misses the topic, and less than 1 to text that repeats words."""
    words = text.lower().split()
    return len(set(words)) / len(words) if re.search(SIGNS[topic], text.lower()) else 0.0
