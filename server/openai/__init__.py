"""OpenAI's API: its request shapes, its errors and the embeddings route."""
