"""What a case is, its inputs, and where cases come from."""
