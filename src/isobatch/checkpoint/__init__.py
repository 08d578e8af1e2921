"""Finding a checkpoint and reading it, lazily and strictly."""
