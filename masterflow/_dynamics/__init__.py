"""The mean field and its geometry: fixed points, linearisation, Lyapunov equations, wells."""
