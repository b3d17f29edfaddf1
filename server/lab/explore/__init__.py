"""`tercet explore`: every order of the outside events of a small scenario."""
