"""Does PEB invent effects in noisy DCM studies, and does it recover a true slope?

Run with ``python -m benchmarks.peb [NULL_STUDIES [SLOPE_STUDIES [SEED]]]``, which counts studies of each network. The
same fits are analysed twice: with their models, and without, which leaves each posterior's peak for its mean.
"""

import sys
import warnings

import numpy as np
import pandas as pd

import bayesmodels as bm
from bayesmodels.samplers.results import Findings
from benchmarks.common import timed

SUBJECTS, SEED = 30, 2027
EXPLAINED = (0.07, 0.11, 0.15)  # shares of each region's variance, taken in turn
USUAL = {"C[seen -> V1]": 0.4, "A[V1 -> FFA]": 0.3, "A[FFA -> V1]": -0.1}
USUAL_SD = 0.05  # between subjects
# What is modulated; how much B differs between subjects in every other study; and its true slope on the score.
NETWORKS = {
    "self-connections": (["V1 -> V1", "FFA -> FFA"], 0.3, 0.5),
    "between regions": (["V1 -> FFA", "FFA -> V1"], 0.1, 0.15),
}


def network(modulated):
    kinds = ["faces", "houses", "scrambled"] * 4
    events = pd.DataFrame({"onset": range(12, 492, 40), "duration": 22, "trial_type": kinds})
    return bm.dcm.specify(
        ["V1", "FFA"],
        events,
        scans=168,
        repetition_time=3.0,
        echo_time=0.03,
        inputs={"seen": kinds[:3]},
        drives=["seen -> V1"],
        connections=["V1 <-> FFA"],
        modulations={"faces": modulated, "houses": modulated},
    )


def simulated_study(name, number, has_slope, rng):
    """The fits, the design, and each B's true slope. Every other effect on B is zero."""
    modulated, spread, slope = NETWORKS[name]
    spec = network(modulated)
    slopes = pd.Series({label: slope * has_slope * ("faces" in label) for label in spec.parameters.index})
    slopes = slopes[slopes.index.str.startswith("B")]
    noise = bm.dcm.simulate(spec, USUAL).std().to_numpy() * np.sqrt(1 / EXPLAINED[number % len(EXPLAINED)] - 1)
    design = pd.DataFrame(
        {"score": rng.permutation(np.linspace(-1.5, 1.5, SUBJECTS)), "age": rng.normal(size=SUBJECTS)}
    )
    fits = []
    for score in design["score"]:
        truth = {label: rng.normal(value, USUAL_SD) for label, value in USUAL.items()}
        truth |= dict(slopes * score + rng.normal(0, spread * (number % 2), len(slopes)))
        scan = spec.with_bold(bm.dcm.simulate(spec, truth, noise=noise, random_seed=rng))
        fits.append(bm.fit(bm.dcm.model(scan), "variational_laplace", draws=2, random_seed=0))
    return fits, design, slopes


def analysed(fits, design, slopes):
    """A row for each effect, by each analysis."""
    peaks = [Findings(gaussian=fit.gaussian, prior=fit.prior, evidence=fit.evidence) for fit in fits]
    for analysis, given in (("default", fits), ("uncorrected", peaks)):
        group, seconds = timed(bm.peb, given, design, "B")
        effects = group.effects.reset_index()
        truth = effects["parameter"].map(slopes) * (effects["covariate"] == "score")
        yield effects.assign(analysis=analysis, truth=truth, seconds=seconds, is_doubted=bool(group.warnings))


def over_studies(values, rows):
    """The effects of one study share data, so the standard error is taken over studies."""
    each = values.groupby(rows["study"]).mean()
    return f"{each.mean():.3f} ± {each.sem():.3f}"


def report(table):
    for (name, analysis), rows in table.groupby(["network", "analysis"], sort=False):
        misses = (rows["lower"] > rows["truth"]) | (rows["upper"] < rows["truth"])
        studies, is_null, has_slope = rows.groupby("study").first(), ~rows["has_slope"], rows["truth"] != 0
        is_mean = is_null & (rows["covariate"] == "mean")
        print(f"{name}, {analysis}: {studies['seconds'].median():.1f} CPU s a study", end="; ")
        print(f"{studies['is_doubted'].sum()} of {len(studies)} doubted")
        for label, chosen in (("null effects", is_null), ("null means", is_mean), ("true slopes", has_slope)):
            own = rows[chosen]
            print(
                f"  {label}: {misses[chosen].sum()} of {len(own)} intervals miss ({over_studies(misses[chosen], own)});"
                f" estimate {over_studies(own['mean'], own)} for {own['truth'].mean():.2f}, SD {own['sd'].mean():.2f}"
            )


def main(nulls=10, with_slope=6, seed=SEED):
    warnings.simplefilter("ignore", bm.TrustWarning)  # they are counted
    tables = []
    for number in range(max(nulls, with_slope)):
        for has_slope in [False] * (number < nulls) + [True] * (number < with_slope):
            for k, name in enumerate(NETWORKS):
                study = simulated_study(name, number, has_slope, np.random.default_rng([seed, k, has_slope, number]))
                facts = {"network": name, "has_slope": has_slope, "study": f"{has_slope} {number}"}
                tables += [effects.assign(**facts) for effects in analysed(*study)]
    report(table := pd.concat(tables, ignore_index=True))
    return table


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
