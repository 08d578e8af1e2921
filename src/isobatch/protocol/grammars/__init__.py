"""Structured output: JSON Schemas, patterns and tool calls as grammars, enforced token by token."""
