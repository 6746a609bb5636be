"""What every operator shares: the toolchain, backend choice, launching and tuning."""
