"""OpenAI request bodies in, response bodies out: validation, chat templates and text."""
