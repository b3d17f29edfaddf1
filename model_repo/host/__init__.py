"""The program that runs in a model instance's process, and the APIs that models see there."""
