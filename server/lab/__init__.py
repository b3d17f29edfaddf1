"""The commands `init`, `infer`, `trace`, `simulate` and `stress`, and `tercet.testing`."""
