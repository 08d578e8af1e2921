"""All arithmetic between token ids and results: one interface, and its implementations."""
