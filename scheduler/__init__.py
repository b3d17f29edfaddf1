"""Who runs what, and when. No I/O: all of it runs under Trio's mock clock."""
