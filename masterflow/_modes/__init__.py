"""The moments of each mode of many Gaussian inputs, and the few sums in which the modes meet.

docs/equivalents.md has the equations. `DeterministicEquivalent` runs them for any rule that they
fit, and `ExactMoments` where they are exact. A model is read in four stages:

===========  ====================================================================
eigenbasis   The graph in the eigenbasis of a dense covariance.
one_mode     Its scalars for one mode, with the sums over all modes marked.
reading      Those scalars as `forms`: linear in the state and in the datum.
recursion    The step of the `moments`, whose terms `stein` and `signs` give.
===========  ====================================================================

`averages` finds the few averages over the datum that this step needs, on the nodes of `quadrature`,
and with `shares` for the sign of a minibatch.
`stepping` compiles it, as arrays `along_modes`, and `long_steps` passes many steps at once. `run`
joins these from a `start`, with the twins of `scatter` and any `strays`, and `readout` makes a law
of its records.
"""
