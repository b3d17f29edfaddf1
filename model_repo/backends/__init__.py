"""One module for each way to run a model. These run only in host processes."""
