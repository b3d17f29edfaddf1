"""OpenAI's routes, on one language model server or on a proxy in front of several."""
