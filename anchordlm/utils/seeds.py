"""Seeds derived from names, so that no result depends on the order of the work or on a resume."""

import hashlib


def derive_seed(*parts: object) -> int:
    """A 48-bit seed (exact in JSON) that depends on `parts` alone."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=6).digest())
