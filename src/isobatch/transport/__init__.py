"""One-sided writes with signals between ranks, over shared memory or TCP. See csrc/transport."""
