"""Two commits, or two environments, interleaved on one card. The sharpest test needs no stored file."""
