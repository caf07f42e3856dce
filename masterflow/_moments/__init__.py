"""The equations that moments obey exactly, when a rule is affine in the state.

docs/moments.md writes them out. A model is read as an `AffineRule`, and its data pick the route:

- Gaussian data: `gaussian_rule` (with `gaussian_data` and `teachers`), then `gaussian`.
- Tables, quadratures and Markov chains: `atoms` and `table_rule`, then `table`.
- Delay lines and filters, fourth moments and very long runs: `polynomials`, then `hierarchy`.

The first two give `Equations` for a mean and a covariance, which `relaxation` brings to rest.
"""
