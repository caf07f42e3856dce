"""The sign of a step, as a mean and a noise."""

import itertools
import math

import attrs

from masterflow._expression.graph import Node, apply, new_inputs
from masterflow._modes.forms import NOTHING, ONE, UNIT, ZERO, Linear, Noisy, Sign, Term, total
from masterflow._modes.stein import TINY, Signed, Stein

_MEAN_SIZE = math.sqrt(2 / math.pi)  # E |z|
# The doubts of `Stein`, for each approximation here. They were found by trial.
_SIGN_DOUBT = 0.6  # c depends on the mode's own input, beyond the first order
_REACH_DOUBT = 0.45  # the saturation is no error function
_OFFSET_DOUBT = 0.7  # nor is the sum Gaussian, with a mean of the input
_MEAN_DOUBT = 0.02  # the same, in a small minibatch
_EDGEWORTH_DOUBT = 2.5  # the terms past the skewness
_UNEVEN_DOUBT = 1.5  # minibatches with and without outliers


def _shares(stein: Stein, signed: Signed) -> list[Node]:
    """The share and the reach of `shares`; for a number, its two `ties` follow."""
    if signed.batch == 1:
        size = apply("absolute", signed.c)
        return [apply("where", apply("less", TINY, size), 1 / size, 0.0), ZERO]
    return stein.shares.setdefault(signed, new_inputs(2 if signed.is_long else 4))


def _offset(stein: Stein, lead: Term, others: list[Term]) -> Node:
    """What a mean of the input adds to its variance. A constant input then has the sign 1."""
    if not others:
        return ZERO
    pooled = 1 - 1e-9  # so that a constant step has a width too
    variance = total(
        (stein.average(stein.product(r.c, s.c)) - pooled * stein.average(r.c) * stein.average(s.c))
        * (r.factor.mean * s.factor.mean)
        for r, s in itertools.product(others, repeat=2)
    )
    spread = apply("maximum", stein.average(stein.product(lead.c, lead.c)), 1e-9)
    return apply("absolute", variance) * (1 - (1 - _MEAN_SIZE**2) / lead.batch) / spread


def _widening(stein: Stein, term: Term) -> Node:
    """E[c**2 z**2] / E c**2 - 1."""
    bare = Noisy(NOTHING, (Term(term.c, term.white, UNIT),))
    plain = stein.average(stein.product(term.c, term.c))
    mean = stein.mean(bare)
    return (stein.noise(bare, bare) + (mean * mean).mean - plain) / (plain + TINY)


def sign_in_a_mode(stein: Stein, lead: Term, others: list[Term]) -> Noisy:
    """Given the c of each datum, their sum is Gaussian.

    Its sign has the mean

        sqrt(2 / pi) E[mean / deviation]

    while that is small, and saturates as an error function does in a large minibatch.
    """
    batch = lead.batch
    share, reach = _shares(stein, Signed(lead.c, batch, tuple(x.c for x in others), True))
    terms = [attrs.evolve(x, c=x.c * share) for x in (lead, *others)]
    offset = _offset(stein, terms[0], terms[1:])
    square = total([lead.factor.mean * lead.factor.mean, offset])
    is_active = apply("sign", square)
    square += 1 - is_active
    scale = Linear(_MEAN_SIZE * batch / apply("sqrt", square), is_long=True)
    terms = [attrs.evolve(x, factor=x.factor * scale) for x in terms]
    together = Noisy(NOTHING, tuple(terms[1:]))  # the noise that all modes share
    linear = stein.mean(Noisy(NOTHING, (terms[0],)))
    widening = _widening(stein, terms[0]) if batch > 1 else ZERO
    signal = (linear * linear).mean * (2 / batch) + apply("absolute", widening)
    linear = linear.scaled(1 + _SIGN_DOUBT * stein.doubt * signal)
    shared = stein.noise(together, together)
    if others:
        linear += stein.mean(together)
        doubt = _OFFSET_DOUBT * offset / square + _MEAN_DOUBT / batch
        linear = linear.scaled(1 - stein.gain_doubt * doubt)
        shared *= 1 - stein.gain_doubt * doubt
    if batch > 2 or others:
        usual = math.sqrt(max(1 - 2 / batch, 0))
        reach = stein.average(reach)
        if others:  # a mean does not shrink with the other data, as c z does
            reach = apply("maximum", reach / (usual or 1), 1.0)
            usual = 1.0
        reach -= _REACH_DOUBT * stein.doubt * apply("absolute", reach - usual)
        # The reach has the cubic terms of three data. The others are taken as for a Gaussian c.
        linear = _saturated(linear, reach, 1 + max(batch - 2, 0) / (2 * batch + 2) * widening)
    sign = Sign(batch, linear, shared)
    own = Term(lead.c, lead.white, Linear(is_active, is_long=True), sign=sign)
    return Noisy(linear + stein.mean(together).scaled(-ONE), (own, *together.terms))


def sign_of_a_number(stein: Stein, term: Term) -> Noisy:
    """For a minibatch, Edgeworth's series for the sum of c / sqrt(S), which has no tails."""
    turn = Linear(apply("sign", term.factor.mean))
    if term.batch == 1:
        return Noisy(NOTHING, (Term(apply("sign", term.c), None, turn),))
    c = term.c
    share, reach, tie, overtones = _shares(stein, Signed(c, term.batch, (c,), False))
    u = c * share
    skew = u * u * u / 3
    score = stein.mean(Noisy(NOTHING, (Term(u + skew + tie, None, UNIT),)))
    score += Linear(_EDGEWORTH_DOUBT * stein.doubt * stein.average(skew))
    # Beside u, the overtones need no accuracy of their own when they have faded.
    score += Linear(stein.gain_doubt * (stein.average(u + overtones) - stein.average(u)))
    variance = apply("maximum", 1 - term.batch * stein.average(u) * stein.average(u), 0.01)
    usual = math.sqrt((1 - 1 / term.batch) * (1 - 2 / term.batch))  # that of a constant c
    excess = apply("maximum", stein.average(reach) / usual - 1, 0.0) if usual else ZERO
    reach = 1 + excess * (1 - _REACH_DOUBT * stein.doubt)
    sign = _erf(score.scaled(reach * term.batch / apply("sqrt", 2 * variance)))
    uneven = apply("absolute", 1 - term.batch * stein.average(stein.product(u, u)))
    sign = sign.scaled((1 - _UNEVEN_DOUBT * stein.gain_doubt * uneven) / reach)
    return Noisy(sign, (Term(c, None, UNIT, sign=Sign(term.batch, sign)),)).times(turn)


def _saturated(m: Linear, reach: Node, width: Node) -> Linear:
    """``m / width - pi / 12 reach**2 m**3 + ...``, which tends to min(1, 1 / reach)."""
    stretch = 1 + math.pi / 24 * apply("maximum", 1 - reach * reach, 0.0) * (m * m).mean
    m = m.scaled(stretch * stretch / width)
    reach = apply("maximum", reach, 1.0)
    return _erf(m.scaled(reach * (math.sqrt(math.pi) / 2))).scaled(1 / reach)


def _erf(x: Linear) -> Linear:
    """The mean and the mean slope of erf(x), for a Gaussian x."""
    inverse = 1 / apply("sqrt", 1 + 2 * apply("absolute", x.covariance(x)))
    score = x.mean * inverse
    slope = 2 / math.sqrt(math.pi) * inverse * apply("exp", -score * score)
    return attrs.evolve(x.scaled(slope), mean=apply("erf", score))
