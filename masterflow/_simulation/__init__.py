"""Members through steps: the one driver for `MonteCarlo`, `Splitting` and the pilot.

- `programs` writes a model's start and step as programs of random numbers, and `simulator` runs
  them on blocks of members, which `workers` share out.
- A `Sample` is an ensemble that can grow. `transient`, `stationary` and `passage` hold the one for
  each verb.
- `tails`, `unmet`, `rare_data` and `wells` look for what a sample is too small to show.

docs/simulation.md gives the methods.
"""
