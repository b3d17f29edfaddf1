"""What the commands `simulate`, `stress` and `trace` run."""
