"""What every part of the library uses: types, errors, options, seeds and text. Import them from here.

``result``, ``runtime`` and ``progress`` are imported by name, since they load pandas, PyTensor and a progress bar.
"""

from bayesmodels.samplers.base.arrays import Array
from bayesmodels.samplers.base.errors import AmbiguousSum, ModelError, TrustWarning, cannot_evaluate, warn
from bayesmodels.samplers.base.options import (
    Count,
    Finite,
    NonNegative,
    Positive,
    Rule,
    Share,
    Whole,
    check_options,
    checked,
    rules_of,
)
from bayesmodels.samplers.base.seeds import Seed, generator
from bayesmodels.samplers.base.terms import Terms, TermsAndGradient
from bayesmodels.samplers.base.text import as_list, element_labels, listed, require_among
