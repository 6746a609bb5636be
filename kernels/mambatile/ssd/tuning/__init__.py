"""The scan as the tuner searches it. No ordinary call imports this."""
