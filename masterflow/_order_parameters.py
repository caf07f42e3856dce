"""Another method, run on the chain of overlaps."""

import attrs

from masterflow._errors import ModelError, UnsupportedError
from masterflow._model.inputs import as_flag
from masterflow._model.values import brief
from masterflow._problem import Feature, Law, Problem, Propagator, Request
from masterflow._problem.request import Verb
from masterflow._propagators.fluid_limit import FluidLimit, from_its_mean
from masterflow._propagators.perturbative_ou import PerturbativeOU
from masterflow._reductions.overlaps.chain import chain_of
from masterflow._reductions.overlaps.symmetry import Symmetry
from masterflow._simulation.sampling import Sampling


@attrs.frozen(slots=False, eq=False, repr=False)
class OrderParameters(Propagator):
    """The law of the overlaps, for a rule that sees N white Gaussian inputs through inner products.

    The overlaps of the weights with one another and with constant vectors, such as a teacher's,
    are a small Markov chain at every N. It is derived from the rule, so no gain need be small, and
    a step costs the same at any N. The result holds the observables and the small parts.

    Parameters
    ----------
    method
        What is run on that chain. `FluidLimit` gives the ODE of Saad and Solla, `PerturbativeOU`
        the fluctuations about it, and `MonteCarlo` or `Splitting` the exact law at this N.
    cross_check
        Whether a small simulation of that chain checks the answer, if ``method`` asks for that too.

    Raises
    ------
    UnsupportedError
        From a verb, if the rule, the data or an observable changes when the inputs are rotated.
        The message quotes the term.

    References
    ----------
    D. Saad and S. A. Solla, On-line learning in soft committee machines, Physical Review E 52,
    4225 (1995).

    Examples
    --------
    >>> teacher = np.ones(10_000) / 100
    >>> data = mf.Independent(x=mf.Normal(std=np.ones(10_000))).derive(y=lambda x: teacher @ x)
    >>> model = mf.Ensemble(mf.rules.lms, data, 1e-4, initial=np.zeros(10_000))
    >>> error = {"error": lambda w: (w - teacher) @ (w - teacher)}
    >>> run = model.evolve(mf.OrderParameters(), steps=[10_000], observe=error)
    >>> round(run.error_mean.item(), 3)  # exp(-1), where the plain mean ODE gives exp(-2)
    0.368
    """

    method: Propagator = FluidLimit()  # noqa: RUF009  (it is frozen)
    cross_check: bool = attrs.field(default=True, kw_only=True)

    features = frozenset(Feature) - {Feature.BRANCH}

    def __attrs_post_init__(self) -> None:
        method = self.method
        if not isinstance(method, FluidLimit | PerturbativeOU | Sampling):
            raise ModelError(
                f"method must be FluidLimit(), PerturbativeOU(), MonteCarlo() or Splitting(); got "
                f"{brief(method)}."
            )
        for name in ("about", "score"):
            if getattr(method, name, None) is not None:
                raise ModelError(
                    f"OrderParameters cannot take `{name}`, which concerns the state of the whole "
                    "model. Leave it out."
                )
        self._convert(as_flag, "cross_check")

    @property
    def _verbs(self) -> frozenset[Verb]:  # type: ignore[override]
        return self.method._verbs

    @property
    def _is_sampled(self) -> bool:
        return isinstance(self.method, Sampling)

    def _reported(self, problem: Problem) -> list[str]:
        try:
            return Symmetry.of(problem).small
        except UnsupportedError:  # `_refusals` will give the reason
            return []

    def _refusals(self, problem: Problem, request: Request) -> list[str]:
        try:
            chain = chain_of(problem, request, self._is_sampled)
        except UnsupportedError as refusal:
            return [str(refusal)]
        # Overlaps hardly vary at a random start, so their ODE may start from their mean.
        is_flow = isinstance(self.method, FluidLimit)
        reduced = from_its_mean(chain.problem) if is_flow else chain.problem
        reasons = self.method._refusals(reduced, chain.request)
        if not len(request.kept) and not request.leaves:
            reasons.append(
                "OrderParameters leaves out the large parts, so there is nothing to report. Give "
                "observables, such as observe={'Q': lambda w: w @ w.T}."
            )
        return reasons

    def _cost(self, problem: Problem, request: Request) -> float:
        chain = chain_of(problem, request, self._is_sampled)
        return self.method._cost(chain.problem, chain.request)

    def _solve(self, problem: Problem, request: Request) -> Law:
        chain = chain_of(problem, request, self._is_sampled)
        try:
            law = self.method._solve(chain.problem, chain.request)
        except UnsupportedError as refusal:  # its own remedy may need `about` or `score`
            remedy = "Use MonteCarlo." if self._is_sampled else "Use OrderParameters(MonteCarlo())."
            raise UnsupportedError(refusal.reasons, remedy) from None
        return chain.lifted(law)
