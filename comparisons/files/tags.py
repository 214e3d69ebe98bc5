"""The name under which each kind of result is saved. A tag never changes, wherever its class moves.

Format 1 recorded a module and a class. Its class names are the tags here, so its files open as they are.
"""

from functools import cache
from pkgutil import resolve_name

# The classes are named in text so that loading a table does not wait for PyMC.
CLASSES = {
    "Basis": "bayesmodels.models.bayes_point:Basis",
    "Classifier": "bayesmodels.models.bayes_point:Classifier",
    "ClosedForm": "bayesmodels.samplers.results:ClosedForm",
    "Diagnosis": "bayesmodels.comparisons.populations.diagnosis:Diagnosis",
    "DirichletMixture": "bayesmodels.comparisons.selection.dirichlet:DirichletMixture",
    "EmpiricalBayes": "bayesmodels.samplers.empirical_bayes:EmpiricalBayes",
    "Evidence": "bayesmodels.samplers.results:Evidence",
    "Findings": "bayesmodels.samplers.results:Findings",
    "Fit": "bayesmodels.samplers.posterior:Fit",
    "FixedEffects": "bayesmodels.comparisons.selection.fixed_effects:FixedEffects",
    "Gaussian": "bayesmodels.samplers.results:Gaussian",
    "GroupDifference": "bayesmodels.comparisons.selection.between:GroupDifference",
    "GroupSelection": "bayesmodels.comparisons.selection.random_effects:GroupSelection",
    "Hierarchy": "bayesmodels.comparisons.populations.hierarchy:Hierarchy",
    "LeaveOneOut": "bayesmodels.comparisons.peb.prediction:LeaveOneOut",
    "ModelAverage": "bayesmodels.comparisons.averaging.models:ModelAverage",
    "ModelComparison": "bayesmodels.comparisons.one_dataset.models:ModelComparison",
    "ModelRegression": "bayesmodels.comparisons.selection.regression:ModelRegression",
    "PEB": "bayesmodels.comparisons.peb.analysis:PEB",
    "ParameterAverage": "bayesmodels.comparisons.averaging.parameters:ParameterAverage",
    "Parameters": "bayesmodels.comparisons.populations.parameters:Parameters",
    "Population": "bayesmodels.comparisons.populations.result:Population",
    "PosteriorComparison": "bayesmodels.comparisons.one_dataset.posteriors:PosteriorComparison",
    "Priors": "bayesmodels.models.voxels:Priors",
    "ProbabilityMap": "bayesmodels.models.maps:ProbabilityMap",
    "Recovery": "bayesmodels.comparisons.studies.recovery:Recovery",
    "Reduction": "bayesmodels.comparisons.nested.reduction:Reduction",
    "Segmentation": "bayesmodels.models.mixture:Segmentation",
    "Sensitivity": "bayesmodels.comparisons.one_dataset.sensitivity:Sensitivity",
    "Solution": "bayesmodels.samplers.results:Solution",
    "Specification": "bayesmodels.dcm.specification:Specification",
    "Study": "bayesmodels.comparisons.studies.study:Study",
    "SubjectFit": "bayesmodels.comparisons.studies.subject_fit:SubjectFit",
}
_TAGS = {place: tag for tag, place in CLASSES.items()}


def tag_of(value: object) -> str | None:
    """The tag of a result, or None for anything else."""
    return _TAGS.get(f"{type(value).__module__}:{type(value).__name__}")


@cache
def class_of(tag: str) -> type:
    if tag not in CLASSES:
        raise ValueError(f"The file holds a {tag}, which is not a result of bayesmodels.")
    return resolve_name(CLASSES[tag])
