"""Are the numbers right? Implementations against the float64 scan and Triton."""
