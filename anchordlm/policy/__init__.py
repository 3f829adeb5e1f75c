"""The anchor policy: its text format, warm start and GRPO."""
