"""Runs before each page's code. As in the tests, an example fails if it raises a doubt that it does not expect."""

import warnings

from bayesmodels import TrustWarning

warnings.simplefilter("error", TrustWarning)
warnings.filterwarnings("error", "Our evaluation of this model differs")
del warnings, TrustWarning  # a page must import what it uses
