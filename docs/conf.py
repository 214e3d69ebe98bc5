"""Sphinx settings. `make docs` builds the manual into site/, and runs its examples."""

import os
import sys
from importlib.metadata import version as installed_version
from pathlib import Path

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE / "_ext"))
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ["PYTHONSTARTUP"] = str(HERE / "_ext" / "kernel_startup.py")

project = "bayesmodels"
author = "The bayesmodels developers"
copyright = author
release = installed_version("bayesmodels")

extensions = [
    "sphinx.ext.autodoc",
    "sphinx.ext.autosummary",
    "sphinx.ext.viewcode",
    "numpydoc",
    "myst_nb",
    "sphinxcontrib.bibtex",
    "generated_pages",
]
exclude_patterns = ["_ext", "_static"]

myst_enable_extensions = ["deflist", "dollarmath"]
myst_heading_anchors = 3

nb_execution_mode = "cache"
nb_execution_cache_path = str(HERE.parent / "build" / "executed")
nb_execution_in_temp = True
nb_execution_timeout = 240
nb_execution_raise_on_error = True
nb_execution_show_tb = True
nb_merge_streams = True
nb_output_stderr = "remove"  # notices about the machine, such as a font cache being built

autodoc_typehints = "none"  # most are private aliases, which the docstrings put into words
autodoc_member_order = "bysource"
autosummary_generate = False
numpydoc_show_class_members = False
toc_object_entries_show_parents = "hide"
default_role = "py:obj"

bibtex_bibfiles = ["references.bib"]
bibtex_default_style = "plain"
bibtex_reference_style = "author_year"

html_theme = "pydata_sphinx_theme"
html_title = project
html_static_path = ["_static"]
html_css_files = ["manual.css"]
html_show_sourcelink = False
html_sidebars = {page: [] for page in ("index", "bibliography")}
html_theme_options = {"navbar_align": "left", "header_links_before_dropdown": 6, "show_toc_level": 2}
