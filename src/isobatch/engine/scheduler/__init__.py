"""Continuous batching with chunked prefill: which sequences run in a step. It handles integers only."""
