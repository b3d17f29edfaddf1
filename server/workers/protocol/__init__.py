"""The link over a network: between a front end and the workers that offer it their instances."""
