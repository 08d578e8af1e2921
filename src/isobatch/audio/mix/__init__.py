"""Finding the effects behind a mix by pruning a differentiable console (Lee et al., 2024 and 2025)."""
