"""Limits on time and on calls, likelihoods in the user's own Python, and the sharing of a run among cores."""

import itertools
from concurrent.futures import wait

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from pytensor.compile.ops import wrap_py
from scipy import stats

import bayesmodels as bm
from bayesmodels.samplers import density
from bayesmodels.samplers.base import crew, meter
from bayesmodels.samplers.evidence import estimate
from bayesmodels.samplers.integration.budget import Budget, longest_run
from benchmarks import problems

Y = np.array([0.9, -0.2, 1.4, 0.3, 2.0, -1.1])
EXACT = stats.norm.logpdf(Y, 0, np.hypot(1, 0.3)).sum()


def black_box(on_call):
    @wrap_py(itypes=[pt.dvector], otypes=[pt.dscalar])
    def log_likelihood(x):
        on_call()
        return np.asarray(-((Y - x) ** 2).sum() / 0.18 - 3 * np.log(0.18 * np.pi))

    with pm.Model() as model:
        pm.Potential("likelihood", log_likelihood(pm.Normal("x", shape=6)))
    return model


def counted(**options):
    calls = itertools.count()
    found = bm.evidence(black_box(calls.__next__), random_seed=1, **options)
    assert abs(found.log_z - EXACT) < 4 * found.mcse
    return found, next(calls)


def test_calls_are_reported_and_fall_with_a_looser_tolerance():
    (_, many), (found, few) = counted(), counted(tolerance=0.02)
    assert found.diagnostics["calls"] == few < many / 5


@pytest.mark.parametrize("limit", [1500, 6000])
def test_a_limit_on_calls_is_kept_and_used(limit):
    (found, calls), (again, _) = counted(max_calls=limit), counted(max_calls=limit)
    assert limit / 2 < calls <= limit
    assert (found.log_z, found.mcse) == (again.log_z, again.mcse)


def test_too_few_calls_are_refused():
    with pytest.raises(bm.ModelError, match="max_calls"):
        counted(max_calls=100)


class Clock:
    """Time that passes only while the likelihood waits, as it would for another program."""

    def __init__(self, monkeypatch, seconds_per_call):
        self.now, self.step = 0.0, seconds_per_call
        monkeypatch.setattr(meter, "time", self)

    def wait(self):
        self.now += self.step

    def perf_counter(self):
        return self.now

    def thread_time(self):
        return 0.0


@pytest.mark.parametrize("seconds_per_call", [0.001, 0.01])
def test_a_slow_function_keeps_the_budget(monkeypatch, seconds_per_call):
    clock = Clock(monkeypatch, seconds_per_call)
    found = bm.evidence(black_box(clock.wait), budget=20, random_seed=1)
    assert abs(found.log_z - EXACT) < 4 * found.mcse < 0.4
    assert 5 < clock.now < 40


def test_a_function_too_slow_for_any_estimate_is_refused_in_time(monkeypatch):
    clock = Clock(monkeypatch, 1.0)
    with pytest.raises(bm.ModelError, match="budget"):
        bm.evidence(black_box(clock.wait), budget=20, random_seed=1)
    assert clock.now <= 40


def test_the_result_does_not_depend_on_the_cores(monkeypatch):
    model, shares = problems.regression(3000, 3)[0], []
    start, share = crew.Crew._start, crew.Crew.map

    def start_and_wait(self):
        start(self)
        wait(self._ready)

    def watched(self, *arguments):
        results = share(self, *arguments)
        shares.append(sum(not ready.exception() for ready in self._ready))
        return results

    monkeypatch.setattr(crew.Crew, "_start", start_and_wait)
    monkeypatch.setattr(crew.Crew, "map", watched)
    monkeypatch.setattr(crew, "WORTH_STARTING", 0)
    monkeypatch.setattr(density, "WORTH_SHARING", 0)
    assert bm.evidence(model, cores=2, random_seed=1) == bm.evidence(model, cores=1, random_seed=1)
    assert max(shares) > 0


def test_the_time_of_earlier_methods_is_not_held_against_a_budget():
    model, exact = problems.beta_binomial()
    used = density.Density(model, meter=meter.Meter(started=-1e6))
    found = estimate(used, np.random.default_rng(1)).evidence
    assert abs(found.log_z - exact) < 4 * found.mcse + 1e-6


def test_a_long_preparation_takes_only_its_own_time_from_the_budget(monkeypatch):
    """As when a solver is compiled. The run goes on at the counted pace, and must wind up at 1.4 times the budget."""
    clock = Clock(monkeypatch, 20)
    timed = meter.Meter(max_seconds=longest_run(30, None))
    with timed.calling_python(1):
        clock.wait()
    assert Budget(30, meter=timed).left == pytest.approx(1.4 * 30 - 20)


def test_a_tight_budget_goes_on_the_search_before_precision():
    """The peaks at plus and minus 1 show a valley, so an estimate without a search would be doubted."""

    @wrap_py(itypes=[pt.dvector], otypes=[pt.dscalar])
    def log_likelihood(x):
        return np.asarray(-((x[0] ** 2 - 1) ** 2 + (x[0] - 1) ** 2 / 10 + (x[1:] ** 2).sum()) / 0.02)

    with pm.Model() as model:
        pm.Potential("likelihood", log_likelihood(pm.Normal("x", shape=5)))
    x = np.linspace(-3, 3, 6001)
    exact = problems.log_integral(stats.norm.logpdf(x) - ((x**2 - 1) ** 2 + (x - 1) ** 2 / 10) / 0.02, x)
    found = bm.evidence(model, max_calls=6000, random_seed=1)
    assert abs(found.log_z - exact + 2 * np.log(101)) < 4 * found.mcse < 0.1
