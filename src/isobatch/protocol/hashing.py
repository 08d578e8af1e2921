"""The hashes behind fingerprints, row keys and seeds. Stored jobs depend on every bit of them."""

import msgspec
from blake3 import blake3


def hash_of(value: object) -> str:
    """128 bits of a hash of any JSON value, whatever the order of its keys."""
    return blake3(msgspec.json.encode(value, order="sorted")).hexdigest(16)


def seed_for(job_seed: int, name: object) -> int:
    """The seed of a request that gives none."""
    return int(hash_of([job_seed, name])[:16], 16)
