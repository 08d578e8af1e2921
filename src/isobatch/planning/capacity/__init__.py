"""Predicting a server's delays and capacity, with queueing models and by simulation."""
