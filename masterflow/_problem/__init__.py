"""A model as propagators see it, what they are asked, and what they answer."""
