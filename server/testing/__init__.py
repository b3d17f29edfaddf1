"""What `tercet.testing` is made of. `tercet stress` draws from the same strategies."""
