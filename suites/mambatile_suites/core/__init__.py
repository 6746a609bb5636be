"""What every operator and command shares: cases, bounds, `Operator`, `Implementation` and their registry."""
