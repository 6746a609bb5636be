"""Does every kernel still compile well for every target? Needs no GPU."""
