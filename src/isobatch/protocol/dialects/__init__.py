"""How a model family writes turns, reasoning and tool calls."""
