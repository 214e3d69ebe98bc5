"""Every public name and every method has a numpydoc docstring that agrees with its signature."""

import inspect

import pytest
from numpydoc.validate import validate

import bayesmodels as bm
from bayesmodels.samplers.fit import METHODS

OF_ALL = {
    "GL06": "an unknown section",
    "GL07": "sections out of order",
    "GL08": "no docstring",
    "SS01": "no summary",
}
OF_FUNCTIONS = {
    "PR01": "a parameter is left out",
    "PR02": "an unknown parameter",
    "PR03": "parameters out of order",
    "PR07": "a parameter has no description",
    "RT01": "no Returns",
}


def public():
    """Each exported function and class, and the public methods of those classes."""
    for namespace in (bm, bm.dcm, bm.models, bm.plots):
        for name in namespace.__all__:
            exported = getattr(namespace, name)
            if not inspect.ismodule(exported):
                yield exported
            if inspect.isclass(exported):
                yield from (x for name, x in vars(exported).items() if inspect.isfunction(x) and name[0] != "_")


def path_of(documented):
    return f"{documented.__module__}.{documented.__qualname__}"


@pytest.mark.parametrize("documented", dict.fromkeys([*public(), *METHODS.values()]), ids=lambda x: x.__qualname__)
def test_docstrings_follow_numpydoc(documented):
    checks = OF_ALL if inspect.isclass(documented) else OF_ALL | OF_FUNCTIONS
    assert [message for code, message in validate(path_of(documented))["errors"] if code in checks] == []


@pytest.mark.parametrize("function", [*METHODS.values(), bm.evidence, bm.empirical_bayes], ids=lambda x: x.__name__)
def test_every_method_cites_its_source(function):
    assert "References\n" in function.__doc__
