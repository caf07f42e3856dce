"""What a stochastic learning algorithm will do: simulation and theory from one declaration."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from masterflow import analysis, extend, rules
from masterflow._accuracy import Auto
from masterflow._compare import compare
from masterflow._ensemble import Ensemble
from masterflow._errors import (
    AccuracyWarning,
    ConvergenceError,
    MasterflowError,
    ModelError,
    PerformanceWarning,
    UnsupportedError,
)
from masterflow._model.chains import ControlledChain, MarkovChain
from masterflow._model.distributions import (
    ComplexNormal,
    Discrete,
    Distribution,
    MultivariateNormal,
    Normal,
    Uniform,
)
from masterflow._model.measures import (
    Clock,
    DataMeasure,
    Empirical,
    Independent,
    Reshuffled,
    Trajectory,
)
from masterflow._model.projection import Box, Periodic
from masterflow._model.rules import UpdateRule, gradient_descent, rule
from masterflow._model.schedules import Constant, Cosine, PowerLaw, Schedule, Staircase
from masterflow._order_parameters import OrderParameters
from masterflow._problem import Propagator
from masterflow._propagators.deterministic_equivalent import DeterministicEquivalent
from masterflow._propagators.exact_moments import ExactMoments
from masterflow._propagators.exact_piecewise import ExactPiecewise
from masterflow._propagators.fluid_limit import FluidLimit
from masterflow._propagators.kramers_moyal import KramersMoyal
from masterflow._propagators.master_equation import MasterEquation
from masterflow._propagators.monte_carlo import MonteCarlo
from masterflow._propagators.perturbative_ou import PerturbativeOU
from masterflow._propagators.splitting import Splitting
from masterflow._sweep import sweep
from masterflow._tune import tune
from masterflow._version import __version__ as __version__

if TYPE_CHECKING:
    from masterflow import plot, spectral
    from masterflow import symbolic as symbolic

__all__ = [
    "AccuracyWarning",
    "Auto",
    "Box",
    "Clock",
    "ComplexNormal",
    "Constant",
    "ControlledChain",
    "ConvergenceError",
    "Cosine",
    "DataMeasure",
    "DeterministicEquivalent",
    "Discrete",
    "Distribution",
    "Empirical",
    "Ensemble",
    "ExactMoments",
    "ExactPiecewise",
    "FluidLimit",
    "Independent",
    "KramersMoyal",
    "MarkovChain",
    "MasterEquation",
    "MasterflowError",
    "ModelError",
    "MonteCarlo",
    "MultivariateNormal",
    "Normal",
    "OrderParameters",
    "PerformanceWarning",
    "Periodic",
    "PerturbativeOU",
    "PowerLaw",
    "Propagator",
    "Reshuffled",
    "Schedule",
    "Splitting",
    "Staircase",
    "Trajectory",
    "Uniform",
    "UnsupportedError",
    "UpdateRule",
    "analysis",
    "compare",
    "extend",
    "gradient_descent",
    "plot",
    "rule",
    "rules",
    "spectral",
    "sweep",
    "tune",
]
_LAZY = ("plot", "spectral", "symbolic")  # what these need takes long to load


def __getattr__(name: str) -> ModuleType:
    if name in _LAZY:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *_LAZY})
