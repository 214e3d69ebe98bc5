"""The fits of a study that failed, in words."""

import pandas as pd

from bayesmodels.samplers.base import listed


def describe_failures(failures: pd.DataFrame) -> str:
    alike = failures.groupby(["model", "error"], sort=False)["subject"]
    lines = (f"subject {listed(subjects)} under {model} ({why})" for (model, why), subjects in alike)
    return listed(lines, 3, "; ")


def require_no_failures(failures: pd.DataFrame) -> None:
    if len(failures):
        raise ValueError(
            f"Some fits failed: {describe_failures(failures)}. Mend them and run the study again, "
            "or leave their subjects out with study.without_failures() (in a command, --drop-failed)."
        )
