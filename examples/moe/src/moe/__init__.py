"""The two data movements of a mixture-of-experts layer on one GPU, in cuTile."""

from moe.combining import combine
from moe.dispatching import dispatch

__all__ = ["combine", "dispatch"]
