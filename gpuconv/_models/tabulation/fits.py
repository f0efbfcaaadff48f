"""Fits a table to a live radial network, and tests whether it gives what the network does."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple, TypedDict

import numpy as np

from ..._radial import fitting
from ..._radial.fitting import Fit, Reals
from ..._radial.table import RadialTable, checked_curve
from ..swap import log
from .pieces import Pieces, evaluate, pieces, values_and_slopes
from .probes import InFloat64, LiveNetwork, direction
from .store import stored

# At 1e-5, the forces of 7net-0 on silicon are 7e-5 eV/A off.
_TOLERANCE = 5e-7
# Tables that are joined need one degree. The higher has half the rows, and several tables compete for the cache.
_PAIR_DEGREES = (7,)
# A table starts below any bond: at 0.5 angstroms or, for models in larger units, at a tenth of the cutoff.
_START, _START_SHARE = 0.5, 0.1
ROUNDING = 1e-6
"""A float32 length may round to just past the cutoff."""
_BEYOND = np.array([1 + ROUNDING, 1.01, 1.1, 1.5, 2.0])
_FIXED, _DENSE = 30, 1024
"""How many lengths are probed on every call, and how many after the network has changed."""
_THINNED = 8
"""One in this many of those gets all its weights computed, unless a table is new or kept from before a change."""
# A whole network may have this many times the rounding error of one matrix product.
_MOST_ROUNDINGS = 100
_RANDOM = "its weights are not a function of each length alone, as with dropout or batch statistics in training mode"


class TableState(TypedDict, total=False):
    """A network's table and what is known of it. It is replaced whole, so that no thread sees half of an update.

    Pickles hold it, so its keys are fixed. Older ones have only "table".
    """

    table: RadialTable | None
    """The last that was fitted. It is kept while there is a problem, which may go away."""
    problem: str
    """Why the network has to run exactly, if it does."""
    lengths: Reals
    """Those that are probed on every call."""
    seen: bytes
    """The probe of `lengths`. The other entries are valid for as long as the network gives these bits."""
    longest: float
    """The length up to which the table is right."""
    sums: Pieces
    """What a probe of the table would give."""
    allowed: Reals
    """How far rounding and the table's own error may take a probe's value and slope from the table's."""
    pairs: dict[int, TableState]
    """A network that sees the species has only this: a state for each pair that it has met."""
    seen_among: bytes
    """For such a pair, the same probe as `seen`, as it last rounded among the rows of other pairs."""


class Weights(NamedTuple):
    """All that a network gives at some lengths, in float64."""

    lengths: Reals
    rows: Reals


def start_of(cutoff: float) -> float:
    return min(_START, _START_SHARE * cutoff)


def fixed_lengths(cutoff: float) -> Reals:
    return np.concatenate([_grid(cutoff, _FIXED), cutoff * _BEYOND[1:3]])


def _grid(cutoff: float, count: int) -> Reals:
    """Evenly spaced lengths that are exact in float32. They avoid round numbers, where a kink is likely."""
    start = start_of(cutoff)
    return (start + (cutoff - start) * (np.arange(count) + 0.382) / count).astype(np.float32).astype(np.float64)


def excess(state: TableState, lengths: Reals, found: Reals) -> Reals:
    """How far a probe is from the table at each length, as a multiple of what is allowed."""
    errors = np.abs(found - evaluate(state["sums"], lengths)) / state["allowed"]
    # `fmin` turns NaN into infinity.
    worst: Reals = np.fmin(np.maximum(*errors.T), np.inf)
    return worst


def examined(live: LiveNetwork, old: TableState, label: str, suspect: float | None = None) -> TableState:
    """The state for the network as it is now. The table is fitted again only if it no longer fits.

    A `suspect` is a length where the two differed. Every later call probes it, to notice if the difference goes away.
    """
    cutoff = live.embedding.cutoff
    suspects = old.get("lengths", np.zeros(0))[len(fixed_lengths(cutoff)) :] if suspect is None else np.array([suspect])
    state = TableState(table=old.get("table"), problem="", lengths=np.concatenate([fixed_lengths(cutoff), suspects]))
    state["seen"] = live.probe(live.embed(state["lengths"])).tobytes()
    try:
        _tabulate(live, state, np.concatenate([_grid(cutoff, _DENSE), suspects]))
    except ValueError as error:
        state["problem"] = str(error)
    except Exception as error:
        # The user's code failed in float64. It may still work in the model's own dtype, so this is no error.
        state["problem"] = f"it cannot be run in float64: {error!r}"
    if state["problem"] and state["problem"] != old.get("problem"):
        log.warning("left %s exact: %s", label, state["problem"])
    elif not state["problem"] and state["table"] is not old.get("table"):
        again = " again, as its weights changed" if old.get("table") else ""
        log.info("tabulated %s%s: %r", label, again, state["table"])
    return state


def is_random(state: TableState) -> bool:
    return state.get("problem") == _RANDOM


def _tabulate(live: LiveNetwork, state: TableState, lengths: Reals) -> None:
    cutoff = live.embedding.cutoff
    # A few lengths first, as a network with dropout comes here on every call.
    weights = live.weights(some := lengths[::_THINNED])
    _check_repeated(weights, live.weights(some[::-3].copy()))
    with InFloat64():
        precise = live.probe(live.embed(lengths))
        _check_repeated(precise[:, 0], live.values(lengths[::-3].copy()))
    every, table = cache(lambda: Weights(lengths, live.weights(lengths))), state["table"]
    if table is None or table.cutoff != cutoff or _mismatch(state, every(), lengths, precise):
        _fit(live, state, Weights(some, weights), every, lengths, precise)

    rounded = np.abs(live.probe(live.embed(lengths)) - precise).max(axis=0)
    if not live.differentiated:
        rounded[0] = np.maximum(rounded[0], np.abs(live.values(lengths) - precise[:, 0]).max())
    if not (rounded <= state["allowed"] + _MOST_ROUNDINGS * live.rounding() * np.abs(precise).max(axis=0)).all():
        raise ValueError("it gives other weights as the model runs it than in float64, by more than rounding")
    state["allowed"] = state["allowed"] + 4 * rounded

    # A table is zero past the cutoff. SevenNet's envelope is not, and nor is a network with a bias.
    beyond = np.abs(live.weights(cutoff * _BEYOND))
    vanishes = beyond[0].max() <= ROUNDING * np.abs(weights).max()
    state["longest"] = cutoff * (1 + ROUNDING if vanishes else 1 - ROUNDING) if beyond.any() else math.inf


def _check_repeated(first: Reals, every_third: Reals) -> None:
    if np.abs(every_third - first[::-3]).max() > 1e-9 * np.abs(first).max():
        raise ValueError(_RANDOM)


def _fit(
    live: LiveNetwork, state: TableState, some: Weights, every: Callable[[], Weights], lengths: Reals, precise: Reals
) -> None:
    """Sets a table that agrees with the network: the one on disk if that does, or else a new one."""
    cutoff, start = live.embedding.cutoff, start_of(live.embedding.cutoff)
    breaks = [length for length in live.embedding.breaks if start < length < cutoff]
    curve = checked_curve(("function", live.weights), ("cutoff", cutoff), ("start", start), ("breaks", breaks))
    degrees = fitting.DEGREES if live.pair is None else _PAIR_DEGREES

    def mismatch(found: Fit, weights: Weights) -> str | None:
        state["table"] = RadialTable._of([found], _TOLERANCE, typed=False)
        return _mismatch(state, weights, lengths, precise)

    def new() -> Fit:
        _check_slopes(live, lengths, precise)
        (found,) = fitting.fit([curve], _TOLERANCE, degrees)
        if reason := mismatch(found, every()):
            raise ValueError(reason)
        return found

    # What is on disk has passed the whole test, for a network with the same probes at all the lengths.
    found = stored((curve.bounds, degrees, _TOLERANCE, some.rows.shape[1]), precise[:, 0], new)
    if found is None or (mismatch(found, some) and mismatch(found, every())):
        new()


def _check_slopes(live: LiveNetwork, lengths: Reals, precise: Reals) -> None:
    """Refuse, before paying for a fit, a network whose autograd slopes are far from its finite differences.

    Lengths where the left and right differences disagree, as at a kink or in noise, do not count.
    """
    (values, slopes), step = precise.T, 1e-6 * live.embedding.cutoff
    with InFloat64():
        left, right = ((live.values(lengths + by) - values) / by for by in (-step, step))
    beyond = np.abs(slopes - right) - 10 * np.abs(left - right) - 1e-3 * np.abs(right).max()
    if np.mean(beyond > 0) > 0.05:
        raise ValueError(_other_slope(lengths[beyond.argmax()]))


def _other_slope(length: float) -> str:
    return (
        f"autograd does not give the slope of its weights near length {length:.4g}, as a table would: "
        "does it use detach, no_grad, a backward pass of its own, or a basis with no gradient?"
    )


def _mismatch(state: TableState, weights: Weights, lengths: Reals, precise: Reals) -> str | None:
    """How the table differs from the network in float64, or None. Sets `sums` and `allowed`."""
    table = state["table"]
    assert table is not None
    if weights.rows.shape[1] != table.weight_numel:
        return "it changes its number of weights"
    # The largest value and slope are often at the very start.
    knots, coefficients, *_ = table._fits[0]
    values, slopes = values_and_slopes(knots, coefficients, np.append(weights.lengths, table.start))
    largest = np.array([np.abs(values).max(), np.abs(slopes).max()])
    largest[1] = np.maximum(largest[1], 1e-3 * largest[0] / (table.cutoff - table.start))
    errors = np.abs(values[:-1] - weights.rows).max(axis=1)
    if not errors.max() <= 2 * _TOLERANCE * largest[0]:
        return f"it has a feature too narrow for a table, near length {weights.lengths[errors.argmax()]:.4g}"
    factors = direction(table.weight_numel)
    state["sums"] = pieces(knots, coefficients @ factors[:, None])
    # The factors' signs are random, so the errors of the weights add up as those of a random walk do.
    state["allowed"] = 4 * _TOLERANCE * largest * np.linalg.norm(factors) + np.finfo(float).tiny
    if (errors := excess(state, lengths, precise)).max() > 1:
        return _other_slope(lengths[errors.argmax()])
    return None
