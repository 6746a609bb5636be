"""What `mambatile init` writes into a user's repository."""
