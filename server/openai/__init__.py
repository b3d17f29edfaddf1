"""OpenAI's API: its shapes and errors, and the routes for completions and embeddings."""
