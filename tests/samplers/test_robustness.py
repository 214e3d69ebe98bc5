"""Bad options, oversized models, interruptions and failing caches end promptly, with one clear message or a result."""

import inspect
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest

import bayesmodels as bm
from bayesmodels.samplers.base import rules_of
from bayesmodels.samplers.density import Density
from bayesmodels.samplers.engine import numba_density
from bayesmodels.samplers.fit import METHODS
from bayesmodels.samplers.integration import prior_mass
from bayesmodels.samplers.recognition.gaussian_prior import gaussian_prior
from benchmarks import problems
from tests import hazard_cases as cases
from tests.hazard_cases import Y
from tests.samplers.recognition.test_dims import modelled

ROOT = Path(__file__).parents[2]


def normal_mean(y=Y):
    return modelled(lambda: pm.Normal("y", pm.Normal("mean"), 1, observed=y))


def options_of(method):
    function = METHODS[method]
    return function, [p.name for p in inspect.signature(function).parameters.values() if p.kind is p.KEYWORD_ONLY]


@pytest.mark.parametrize("method", METHODS)
def test_every_option_of_every_method_is_validated(method):
    function, names = options_of(method)
    assert set(names) - {"latent"} <= set(rules_of(function))  # latent names variables, and em looks them up
    for name in set(names) - {"latent"}:
        for value in (-20, np.nan, "many", [1]):
            with pytest.raises(ValueError, match=f"{name} must be"):
                bm.fit(normal_mean(), method, **{name: value})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tolerance": 0}, "tolerance must be"),
        ({"budget": np.inf}, "budget must be"),
        ({"random_seed": -1}, "random_seed must be"),
        ({"potentials": "priors"}, "potentials must be"),
        ({"quick": True}, "no option 'quick'"),
        ({"method": "laplace", "tolerance": 0.1}, "no option 'tolerance'"),
        ({"method": "importance", "idata": "draws"}, "takes no idata"),
    ],
)
def test_the_options_of_an_evidence_are_validated(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        bm.evidence(normal_mean(), **options)


def test_smc_says_when_it_misses_its_tolerance():
    with pytest.warns(bm.TrustWarning, match="budget ran out"):
        assert bm.fit(normal_mean(), "smc", tolerance=1e-7, budget=0.2, random_seed=1).evidence.warnings


def test_an_oversized_model_is_refused_before_its_prior_is_measured(monkeypatch):
    monkeypatch.setattr(prior_mass, "refuse_hazards", None)
    model = modelled(lambda: pm.Normal("y", pm.Normal("x", pm.Normal("mean"), shape=300_000).sum(), observed=0.0))
    for call in (bm.evidence, lambda model: bm.fit(model, "smc", draws=100)):
        with pytest.raises(bm.ModelError, match="300,001 parameters, and the limit is 20,000"):
            call(model)
    with pytest.raises(bm.ModelError, match="10 GB"):
        bm.fit(model, "nuts")
    with pytest.raises(bm.ModelError, match="limit is 10,000,000"):
        bm.fit(modelled(lambda: pm.Normal("x", shape=(10**5, 10**5))), "mean_field")


@pytest.mark.parametrize(
    ("prior", "log_density"),
    [
        (pm.HalfFlat, lambda x: -pt.log(x)),
        (pm.Flat, lambda x: -pt.log1p(pt.abs(x))),
        (pm.Uniform, lambda x: -pt.log(x) - pt.log1p(-x)),
    ],
)
def test_an_improper_potential_is_refused_without_trying_to_integrate_it(prior, log_density, monkeypatch):
    monkeypatch.setattr(prior_mass, "integrate", None)
    with pm.Model() as model:
        pm.Potential("jeffreys", log_density(x := prior("x")))
        pm.Normal("y", x, observed=Y)
    with pytest.raises(bm.ModelError, match="'jeffreys' is improper"):
        bm.evidence(model, potentials="prior")


def test_a_bambi_model_is_taken():
    bambi = pytest.importorskip("bambi")
    priors = {"Intercept": bambi.Prior("Normal", mu=0, sigma=1), "sigma": 1.0}
    model = bambi.Model("y ~ 1", pd.DataFrame({"y": Y}), priors=priors)
    assert bm.evidence(model, "exact").log_z == pytest.approx(cases.shared_mean(Y))
    assert bm.fit(model, "exact").summary().loc["Intercept", "mean"] == pytest.approx(Y.sum() / 6)


def test_nuts_says_when_its_paths_are_cut_short():
    with pytest.warns(bm.TrustWarning) as caught:
        fit = bm.fit(normal_mean(), max_treedepth=1, random_seed=1)
    assert any("Raise max_treedepth" in str(each.message) for each in caught)
    assert fit.idata.sample_stats["reached_max_treedepth"].sum() == fit.diagnostics["reached_max_treedepth"] > 0


@pytest.mark.filterwarnings("ignore::bayesmodels.TrustWarning")
def test_no_two_chains_share_a_start(monkeypatch):
    starts, for_nutpie = [], numba_density.for_nutpie

    def recording(*arguments):
        *model, start = arguments
        return for_nutpie(*model, lambda seed: starts.append(start(seed)) or start(seed))

    monkeypatch.setattr(numba_density, "for_nutpie", recording)
    bm.fit(normal_mean(), chains=100, draws=1, tune=1, random_seed=1)
    assert len(np.unique(starts)) == len(starts) >= 100


def test_nuts_refuses_machine_code_of_another_density(monkeypatch):
    for_nutpie = numba_density.for_nutpie
    other = Density(normal_mean(Y + 1))
    monkeypatch.setattr(numba_density, "for_nutpie", lambda *given: for_nutpie(*given[:2], other.numbers, given[3]))
    with pytest.raises(bm.ModelError, match="not the one that PyMC gives"):
        bm.fit(normal_mean(), random_seed=1)


def run(code, folder, **environment):
    environment = os.environ | {"PYTHONPATH": str(ROOT)} | environment
    done = subprocess.run([sys.executable, "-c", code], cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout


SAMPLE = """
import numpy as np, pymc as pm, bayesmodels as bm
with pm.Model() as model:
    pm.Normal("y", pm.Normal("mean"), 1, observed=np.linspace(0, 2, 20_000))
print(round(bm.fit(model, cores=1, random_seed=1).summary().loc["mean", "mean"], 2))
"""

INTERRUPT = """
import os, signal, threading
signal.signal(signal.SIGINT, signal.default_int_handler)
threading.Timer(1, os.kill, (os.getpid(), signal.SIGINT)).start()
try:
    bm.fit(model, draws=10_000_000, chains=2, cores=1)
except KeyboardInterrupt:
    print("interrupted")
"""

NOWHERE_TO_WRITE = """
import errno
from numba.core import caching
def refuse(*arguments):
    raise OSError(errno.EROFS, "Read-only file system")
caching._CacheLocator.ensure_cache_path = caching.IndexDataCacheFile._open_for_write = refuse
import bayesmodels.dcm.switched
"""


def test_nuts_survives_a_damaged_or_unwritable_cache_and_yields_to_ctrl_c(tmp_path):
    caches = {"PYTENSOR_FLAGS": f"base_compiledir={tmp_path}", "NUMBA_CACHE_DIR": str(tmp_path)}
    assert run(SAMPLE + INTERRUPT, tmp_path, **caches).split() == ["1.0", "interrupted"]
    files = list(tmp_path.rglob("*.nb[ic]"))
    assert files
    for file in files[::2]:
        file.write_bytes(file.read_bytes()[:40])
    assert run(NOWHERE_TO_WRITE + SAMPLE, tmp_path, **caches).split() == ["1.0"]


def test_a_clone_without_symlinks_imports(tmp_path):
    for name in ("bayesmodels", "samplers", "comparisons"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("samplers", "comparisons"))
    for name in ("samplers", "comparisons"):
        (tmp_path / "bayesmodels" / name).write_text(f"../{name}")  # as git leaves a link
    found = run("import bayesmodels.samplers.base.errors as module; print(module.__file__)", tmp_path)
    assert Path(found.strip()) == tmp_path / "samplers/base/errors.py"


def test_full_rank_is_doubted_where_it_is_much_too_narrow():
    with pytest.warns(bm.TrustWarning, match="SDs may be much too small"):
        bm.fit(problems.bananas()[0], "full_rank", random_seed=1)


def test_a_half_normal_without_its_transform_is_no_gaussian_prior():
    model = modelled(lambda: pm.Normal("y", pm.HalfNormal("a", default_transform=None) + pm.Normal("b"), observed=Y))
    assert gaussian_prior(Density(model)).names == ("b",)


def test_the_model_may_be_left_out_inside_its_block():
    with normal_mean():
        found = [
            bm.evidence(random_seed=1),
            bm.evidence("exact"),
            bm.fit("exact").evidence,
            bm.fit(method="exact").evidence,
        ]
    assert [each.log_z for each in found] == pytest.approx([cases.shared_mean(Y)] * 4, abs=1e-3)
    with pytest.raises(TypeError, match="`with` block"):
        bm.fit("exact")


@pytest.mark.parametrize("role", ["prior", "likelihood"])
@pytest.mark.parametrize("method", METHODS)
def test_no_method_drops_a_potential(method, role):
    with pm.Model() as model:
        x = pm.Normal("x", 1, 1)
        pm.Potential("pull", -((x - 4) ** 2) / 2)
        pm.Normal("y", x, 1, observed=1.0)
    try:
        fit = bm.fit(model, method, potentials=role, random_seed=1)
    except bm.ModelError:
        assert method in ("rejection", "variational_laplace", "belief_propagation", "em")
        return
    error = 3**-0.5 / 400**0.5  # of a mean of 400 effective draws, the fewest that pass without a warning
    assert abs(float(fit.idata["posterior"]["x"].mean()) - 2) < 4 * error
