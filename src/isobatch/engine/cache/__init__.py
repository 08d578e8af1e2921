"""Paged KV memory, recurrent state and prefix caching, by number. The runner owns the bytes."""
