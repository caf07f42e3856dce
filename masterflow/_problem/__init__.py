"""A model as propagators see it, what they are asked, and what they answer."""

from masterflow._problem.diagnostic import Diagnostic
from masterflow._problem.features import BEYOND_A_CHAIN, ROUGH, Feature, features
from masterflow._problem.law import (
    TOLERATED,
    Extent,
    Histogram,
    Law,
    Passage,
    Sublattice,
    Uncertainty,
)
from masterflow._problem.problem import Average, Problem, followed
from masterflow._problem.propagator import Propagator
from masterflow._problem.request import MAX_RECORDED, Axis, Interval, Request, Verb, require_room
