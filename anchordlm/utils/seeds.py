"""Seeds derived from names, so that no result depends on the order of the work or on a resume."""

import hashlib


def derive_seed(*parts: object) -> int:
    """Return a seed that depends on `parts` alone. It has 48 bits, so any reader of JSON holds it exactly."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=6).digest())
