"""Timing jobs against the machine's ceiling and against transformers."""
