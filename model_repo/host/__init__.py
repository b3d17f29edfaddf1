"""The program that runs in a model instance's process, and the interface that backends have."""
