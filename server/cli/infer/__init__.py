"""`tercet infer`: one request from the shell."""
