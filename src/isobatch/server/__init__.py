"""The HTTP server: OpenAI's routes, tenants, files and batches, over one engine."""
