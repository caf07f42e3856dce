"""The equations that means and covariances obey exactly, when a rule is affine in the state."""
