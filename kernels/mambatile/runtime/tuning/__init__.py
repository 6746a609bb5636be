"""Searching for fast configurations, and remembering the winners."""
