"""Fitting the cost model of a step to timings."""
