"""Native models: an `async def infer` that runs on Trio."""
