"""The model repository: find models on disk, and load, unload and poll them."""
