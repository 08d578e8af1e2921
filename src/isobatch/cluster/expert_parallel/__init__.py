"""Expert parallelism: starting the ranks that share a model's experts, and keeping them in step."""
