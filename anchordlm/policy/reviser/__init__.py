"""The reviser: a policy that chooses which spans of a draft stay pinned."""
