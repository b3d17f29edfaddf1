"""A folder on each model's `sys.path`, which processes that the model spawns inherit."""
