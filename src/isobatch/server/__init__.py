"""The HTTP server: OpenAI's routes, tenants, files and batches, over one engine.

Its threads:
- The event loop has routes, keys and limits, and a pool for the routes that use the database.
- Each tenant has one that parses, tokenises and compiles, and one for large responses, so no step waits.
- The engine's takes requests from a queue between steps. No other changes the engine.
- The dispatcher gives the engine each tenant's batch rows, and commits their outcomes with the usage.
- The file worker reads a batch's input, writes its files, and sweeps what has expired.
- One saves interactive usage and the private statistics.
"""
