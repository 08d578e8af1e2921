"""Predicting and tuning. The names in `__all__` are public, and work on arrays."""

from isobatch.planning.bandit import Bandit
from isobatch.planning.batching import Batching
from isobatch.planning.events import simulate
from isobatch.planning.regression import list_regression
from isobatch.planning.single import clipping

__all__ = ["Bandit", "Batching", "clipping", "list_regression", "simulate"]
