"""Searching the engine options for the fastest."""
