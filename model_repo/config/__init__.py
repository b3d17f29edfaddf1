"""From a model's folder and its `config.pbtxt` to the scheduler's `ModelSpec`."""
