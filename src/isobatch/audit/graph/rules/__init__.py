"""How each operator passes labels on. Importing this fills `node.RULES`."""

from isobatch.audit.graph.rules import (
    attention,
    constants,
    control,
    elementwise,
    indexing,
    movement,
    products,
    recurrent,
    reductions,
    windows,
)

__all__ = [
    "attention",
    "constants",
    "control",
    "elementwise",
    "indexing",
    "movement",
    "products",
    "recurrent",
    "reductions",
    "windows",
]
