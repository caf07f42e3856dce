"""The search of `tune`: its space, its trials, the way downhill, and the choice of a method."""
