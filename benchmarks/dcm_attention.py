"""Simulated attention to visual motion: does the model that generated the data win?

Run with ``python benchmarks/dcm_attention.py``. The design is modelled on Büchel and Friston's (1997): blocks
of fixation, stationary dots, and moving dots with and without attention.
"""

import numpy as np
import pandas as pd

import bayesmodels as bm

BLOCKS = 3 * [
    "",
    "attended",
    "",
    "ignored",
    "",
    "attended",
    "",
    "ignored",
    "stationary",
    "",
    "stationary",
    "",
]
EVENTS = pd.DataFrame({"onset": 32.2 * np.arange(len(BLOCKS)), "duration": 32.2, "trial_type": BLOCKS})
INPUTS = {
    "photic": ["stationary", "ignored", "attended"],
    "motion": ["ignored", "attended"],
    "attention": "attended",
}
SHARED = {
    "C[photic -> V1]": 1.0,
    "A[V1 -> V5]": 0.1,
    "A[V5 -> V1]": 0.1,
    "A[V5 -> SPC]": 0.2,
    "A[SPC -> V5]": 0.05,
    "B[motion: V1 -> V5]": 0.25,
}
# Where attention acts: further drives, further modulations, and their strengths.
RIVALS = {
    "forward": ([], {"attention": ["V1 -> V5"]}, {"B[attention: V1 -> V5]": 0.2}),
    "backward": ([], {"attention": ["SPC -> V5"]}, {"B[attention: SPC -> V5]": 0.4}),
    "drive": (["attention -> SPC"], {}, {"C[attention -> SPC]": 0.5}),
    "gate": (
        ["attention -> SPC"],
        {"SPC": ["V1 -> V5"]},
        {"C[attention -> SPC]": 0.5, "D[SPC: V1 -> V5]": 1.2},
    ),
}
NOISE = 0.1  # percent


def rival(name):
    drives, modulations, _ = RIVALS[name]
    return bm.dcm.specify(
        ["V1", "V5", "SPC"],
        EVENTS,
        scans=360,
        repetition_time=3.22,
        echo_time=0.04,
        inputs=INPUTS,
        connections=["V1 <-> V5", "V5 <-> SPC"],
        drives=["photic -> V1", *drives],
        modulations={"motion": ["V1 -> V5"], **modulations},
    )


def simulated(name, seed, noise=NOISE):
    return bm.dcm.simulate(rival(name), SHARED | RIVALS[name][2], noise=noise, random_seed=seed)


def main():
    for noise in (NOISE, 0.3):
        print(f"noise SD {noise}%: the generating model's lead in free energy, over 10 data sets")
        for truth in RIVALS:
            leads = []
            for seed in range(10):
                bold = simulated(truth, seed, noise)
                models = {name: bm.dcm.model(rival(name).with_bold(bold)) for name in RIVALS}
                scores = {name: bm.fit(m, "variational_laplace").evidence.log_z for name, m in models.items()}
                leads.append(scores.pop(truth) - max(scores.values()))
            print(
                f"  {truth:9} wins {sum(x > 0 for x in leads)}, median {np.median(leads):.1f}, least {min(leads):.1f}"
            )


if __name__ == "__main__":
    main()
