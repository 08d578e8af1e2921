"""OpenAI's Batch API: validating, running and finishing batches."""
