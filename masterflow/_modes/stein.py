"""The mean and the noise of a mode's step, over one datum.

The datum's number c depends on mode i through the *fields* h = sum over i of V_i z_i. Take their
covariance B for its mean between members. Then, by Stein's lemma,

    E[c z_i] = G . V_i,                G = E[c h'] B^-1,
    E[c z_i z_i] = I + V_i' H V_i,     I = E c,     H = B^-1 E[c h h'] B^-1 - I B^-1.

Here I, G and H are inputs of the graph, which `averages` fills.
"""

import functools
import itertools
import math
from collections.abc import Mapping
from typing import NamedTuple

import attrs

from masterflow._expression.graph import Node, apply, inputs_of, new_inputs
from masterflow._modes.forms import (
    NOTHING,
    ONE,
    ZERO,
    Kind,
    Linear,
    Noisy,
    Term,
    Variable,
    times,
    total,
)

Vector = Mapping[Node, Linear]  # V_i of one field, for each white input z_i

TINY = 1e-300
# With the doubt 1, a figure moves by about as much as these approximations may err. By trial.
_SQUARE_DOUBT = 1.0
_GAIN_DOUBT = 0.4
_SKEW_DOUBT = 0.2
_SIGNAL_DOUBT = 0.5
_SMOOTHEST = 1e-3  # of a square's relative variance, which is 0 for a c of one size


class Signed(NamedTuple):
    """A minibatch whose sum has its sign taken."""

    c: Node
    batch: int
    signals: tuple[Node, ...]  # the numbers that give the sum a mean; in a mode, so does c z
    is_long: bool


class Stein:
    """It lists the `averages` that its graphs read."""

    def __init__(self) -> None:
        self.numbers: dict[Node, Linear] = {}  # the functions of the state that c reads, by input
        # Each is 0, except in the twin that tries an approximation: of the drift, or of the gain.
        self.doubt, self.gain_doubt = self.doubts = new_inputs(2)
        self._products: dict[frozenset[Node], Node] = {}
        self.restart({})

    def restart(self, fields: dict[Node, Vector]) -> None:
        """With no averages yet, and these fields, by the input that stands for each in c."""
        self.fields = fields
        self.shares: dict[Signed, list[Node]] = {}
        self.averages: dict[tuple[Node, tuple[int, ...]], Node] = {}  # by c and the index
        self.slopes: dict[tuple[Node, Node], Node] = {}  # of E c, by c and one of the numbers
        self._squared: dict[Variable, tuple[Node, bool]] = {}  # c, and whether it is a mode's
        self._signals: dict[tuple[Node, Node | None], Node] = {}  # their shares of those squares
        self._blurs: dict[tuple[Node, bool], Node] = {}
        self._second = functools.cache(self._second_moment)

    def product(self, c: Node, d: Node) -> Node:
        """One node for either order, since each is averaged."""
        return self._products.setdefault(frozenset([c, d]), times(c, d))

    def average(self, c: Node, *index: int) -> Node:
        """I, or with one or two indices an entry of G or H."""
        if c.is_number:
            return ZERO if index else c
        return self.averages.setdefault((c, index), Node("input"))

    def mean(self, x: Noisy) -> Linear:
        """Over the datum, as a function of the state."""
        means = (self._mean(term, x.is_long) * term.factor for term in x.terms if not term.sign)
        return sum(means, x.steady)

    def drift(self, x: Noisy) -> Linear:
        """`mean`, with the doubts of `sharp`. A skewed c also gives a number a drift of its own."""
        terms = [x.steady]
        for term in x.terms:
            mean = self.mean(Noisy(Linear(ZERO, is_long=x.is_long), (term,)))
            blur = self._blurs.get((term.c, x.is_long))
            if blur is not None and not term.sign:
                mean = mean.scaled(1 / apply("sqrt", 1 + blur))
                if not x.is_long:
                    spread = apply("sqrt", apply("absolute", self._covariance(term, term)))
                    skew = _SKEW_DOUBT * spread / term.batch + self._skew(term)
                    mean += Linear(skew * blur / (1 + blur))
            terms.append(mean)
        return sum(terms[1:], terms[0])

    def noise(self, x: Noisy, y: Noisy) -> Node:
        """The covariance over the datum, averaged over the state."""
        return total(
            times(self._covariance(r, s) / r.batch, self._louder(r, s))
            for r, s in itertools.product(x.terms, y.terms)
            if r.batch == s.batch and (r.sign is None) == (s.sign is None)  # else independent
        )

    def _louder(self, r: Term, s: Term) -> Node:
        """A twin's factor for a noise that is divided by a running square."""
        shares = [self._signals.get((x.c, x.white), ZERO) for x in (r, s)]
        if ZERO in shares:
            return ONE
        return 1 + _SIGNAL_DOUBT * self.gain_doubt * apply("sqrt", shares[0] * shares[1])

    def _vector(self, a: int, white: Node) -> Linear:
        return list(self.fields.values())[a].get(white, NOTHING)

    def _second_moment(self, a: int, b: int, k: Node, m: Node) -> Node:
        return (self._vector(a, k) * self._vector(b, m)).mean

    def _along(self, c: Node, white: Node) -> Linear:
        """The product G . V."""
        self.average(c)
        terms = (self._vector(a, white).scaled(self.average(c, a)) for a in range(len(self.fields)))
        return sum(terms, Linear(ZERO, is_long=True))

    def _mean(self, term: Term, is_long: bool) -> Linear:
        if term.white is not None:
            return self._along(term.c, term.white)
        read = [x for x in inputs_of([term.c]) if x in self.numbers]
        changes = (
            attrs.evolve(self.numbers[x], mean=ZERO).scaled(
                self.slopes.setdefault((term.c, x), Node("input"))
            )
            for x in read
        )
        mean = sum(changes, Linear(self.average(term.c)))
        return Linear(mean.unshifted) if is_long else mean

    def _covariance(self, r: Term, s: Term) -> Node:
        factors = r.factor * s.factor
        if r.sign and s.sign:
            return times(factors.mean, self._of_signs(r, s)) if r.white is s.white else ZERO
        both = self.product(r.c, s.c)
        if r.white is None and s.white is None:
            means = times(self.average(r.c), self.average(s.c))
            return times(factors.mean, self.average(both) - means)
        if r.white is None:
            return self._covariance(s, r)
        if s.white is None:
            alone = self._along(r.c, r.white).scaled(-self.average(s.c))
            return ((self._along(both, r.white) + alone) * s.factor * r.factor).mean
        terms = [self.average(both) if r.white is s.white else ZERO]
        for a, b in itertools.combinations_with_replacement(range(len(self.fields)), 2):
            # H - G G', with the entries (a, b) and (b, a) in one term where that is possible.
            pairs = {
                (j, k): self.average(both, a, b) - self.average(r.c, j) * self.average(s.c, k)
                for j, k in [(a, b), (b, a)]
            }
            if r.white is s.white:
                pairs = {(a, b): total(pairs.values())}
            terms += [times(x, self._second(*k, r.white, s.white)) for k, x in pairs.items()]
        return times(factors.mean, total(terms))

    # Squares, as in RMSProp and Adam.

    def square(self, x: Noisy, y: Noisy) -> Linear:
        """``x y``, as a variable with the right mean, and a variance from the kurtosis of c z."""
        signal = (self.mean(x) * self.mean(y)).mean
        mean = signal + self.noise(x, y)
        first = x.terms[0]
        # As far as a step is signal, dividing by its size takes out its noise.
        self._signals[first.c, first.white] = apply("absolute", signal / (mean + TINY))
        variable = Variable(Kind.SQUARE)
        self._squared[variable] = first.c, x.is_long
        variable.covariances[variable] = mean * mean * self._roughness(first)
        return Linear(mean, {variable: ONE}, x.is_long or y.is_long)

    def _roughness(self, term: Term) -> Node:
        """The relative variance of a minibatch's square."""
        square = self.product(term.c, term.c)
        spread = self.average(square)
        kurtosis = self.average(self.product(square, square)) / (spread * spread + TINY)
        kurtosis *= 1 if term.white is None else 3
        return 2 + (kurtosis - 3) / term.batch

    def _skew(self, term: Term) -> Node:
        """Twice the drift from Cov(c, c**2), for a relative variance 1 of the running square."""
        square = self.product(term.c, term.c)
        spread = self.average(square)
        covariance = self.average(self.product(term.c, square)) - self.average(term.c) * spread
        roughness = apply("maximum", self._roughness(term), _SMOOTHEST)
        drift = covariance * term.factor.mean / (term.batch * spread * roughness + TINY)
        return 2 * apply("absolute", drift)

    @property
    def has_squares(self) -> bool:
        """Whether a running square is taken to be the same in all members."""
        return bool(self._blurs)

    def sharp(self, x: Linear) -> Node:
        """A mean square, for a nonlinear function. Its relative variance is noted as a doubt.

        A large step raises the square that divides it, so the true drift is weaker by about that.
        """
        blur = x.covariance(x) / (x.mean * x.mean + TINY)
        for variable in x.slopes.keys() & self._squared.keys():
            self._blurs[self._squared[variable]] = _SQUARE_DOUBT * self.doubt * blur
        return x.mean / (1 + _GAIN_DOUBT * self.gain_doubt * blur)

    def _of_signs(self, r: Term, s: Term) -> Node:
        """Their correlation is that of sign(c) for one datum, and an arcsine for many."""
        assert r.sign
        assert s.sign
        batch = r.sign.batch
        signs = [apply("sign", x.c) for x in (r, s)]
        variances = []
        for c, sign in zip(signs, (r.sign, s.sign), strict=True):
            is_zero = apply("power", 1 - self.average(self.product(c, c)), batch)
            variance = 1 - is_zero - total([(sign.mean * sign.mean).mean, sign.shared])
            variances.append(apply("maximum", variance, 0.0))
        if r.sign is s.sign:
            return variances[0]
        many = apply("arcsin", self._correlation(r.c, s.c)) * (2 / math.pi)
        correlation = self._correlation(*signs) / batch + (1 - 1 / batch) * many
        return correlation * apply("sqrt", variances[0] * variances[1])

    def _correlation(self, c: Node, d: Node) -> Node:
        cross, first, second = (self.average(self.product(*x)) for x in [(c, d), (c, c), (d, d)])
        ratio = cross / apply("sqrt", apply("maximum", first * second, TINY))
        return apply("maximum", apply("minimum", ratio, 1.0), -1.0)
