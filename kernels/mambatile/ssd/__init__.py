"""The Mamba-2 state-space scan: its public function, its backends and one file per kernel."""
