"""Final answers: `extraction` finds the one that a reply states, `parser` reads it, and `checking` grades it."""
