"""Two commits, or two environments, taking turns on one card. The sharpest test needs no stored file."""
