"""The `tercet` command, with one module for each subcommand."""
