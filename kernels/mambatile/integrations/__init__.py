"""Running other libraries' models on our operators."""
