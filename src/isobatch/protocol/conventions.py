"""How requests are put to the model, where a release has changed that.

A job or a server's batch stores its conventions when it begins, and keeps them to its end. So it never mixes
answers to two questions, and it verifies with its own bits.
"""

import msgspec


class Conventions(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    schema_text: str = "Answer with JSON that fits this JSON Schema:"
    """What stands before the schema of a `response_format`. If it is empty, the model sees no schema."""
    adapts_schemas: bool = True
    """Whether schemas pass through `schemas.py`, or go to llguidance as they are."""
    shields_markup: bool = True
    """Whether users' text is kept from becoming a template's tokens, also those not marked as special."""
    stops_at_controls: bool = True
    """Whether a stop string can match a control token."""
    moves_system: bool = True
    """Whether system messages go where the template will not drop them."""
    dialects: bool = True
    """Whether a model thinks and calls in its own form, within a budget, others' token ids fail, and a
    `max_tokens` beyond the context is lowered."""
    truncate_dim: bool = True
    """Whether embeddings are cut to the size that their model was saved with."""


CURRENT = Conventions()
# For the migrations of manifests and of a server's data.
OF_FORMAT_1 = Conventions(
    schema_text="",
    adapts_schemas=False,
    shields_markup=False,
    stops_at_controls=False,
    moves_system=False,
    dialects=False,
    truncate_dim=False,
)
