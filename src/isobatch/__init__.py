"""Batch inference for language models, with the same bits whatever else is in the batch.

The names in `__all__` are the public API. Everything in the subpackages may change.
"""

from typing import TYPE_CHECKING, Any

from isobatch.errors import IsobatchError, SetupError

if TYPE_CHECKING:
    from isobatch.api import LLM, Result, run
    from isobatch.jobs.summary import Summary

__all__ = ["LLM", "IsobatchError", "Result", "SetupError", "Summary", "run"]


def __getattr__(name: str) -> Any:
    # The engine is imported on first use, so that `isobatch --help` is quick.
    if name == "__version__":
        from importlib.metadata import version

        return version("isobatch")
    if name in __all__:
        from isobatch import api

        return getattr(api, name)
    raise AttributeError(f"module 'isobatch' has no attribute {name!r}")
