"""Token ids in, token ids out: the loop, its scheduler and its cache."""
