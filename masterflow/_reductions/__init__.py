"""From a `Problem` to a smaller one, and the way back."""
