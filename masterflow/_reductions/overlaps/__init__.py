"""The small Markov chain of overlaps behind a model with many white Gaussian inputs."""
