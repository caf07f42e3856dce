"""Members through steps: the one driver for `MonteCarlo`, `Splitting` and the pilot."""
