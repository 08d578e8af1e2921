"""Predicting a job's time and memory."""
