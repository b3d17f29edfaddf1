"""The bridge that serves models to an NVIDIA Dynamo front end."""
