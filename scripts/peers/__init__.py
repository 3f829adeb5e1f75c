"""What other projects and plain Python do with the same input: the checks of scripts/check_against, and adapters."""
