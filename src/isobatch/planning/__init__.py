"""Predicting and tuning. The names in `__all__` are public, and work on arrays."""

from isobatch.planning.capacity.batching import Batching
from isobatch.planning.capacity.events import simulate
from isobatch.planning.capacity.single import clipping
from isobatch.planning.cost.regression import list_regression
from isobatch.planning.tuning.bandit import Bandit

__all__ = ["Bandit", "Batching", "clipping", "list_regression", "simulate"]
