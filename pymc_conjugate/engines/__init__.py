"""One module per route: each runs a plan."""
