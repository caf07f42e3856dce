"""The small Markov chain of overlaps behind a model with many white Gaussian inputs.

Three modules read a rule as inner products, and know nothing of the chain:

===========  ====================================================================
long_axis    Which arrays of a graph run along the N inputs.
coordinates  The same graph, for the few coordinates of its vectors.
symmetry     Both for a whole model; its constant vectors; the reasons to refuse.
===========  ====================================================================

`spikes` first rewrites matrices that are nearly the identity. `white` draws the coordinates of the
data, `state` holds the overlaps, and `chain` writes their step.
"""
