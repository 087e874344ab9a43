"""Sphinx's settings. From the repository's root: sphinx-build -W -c docs . build/site

The root is the source folder, so the same relative links work in the plain files and on the site.
What only Sphinx understands is added to the pages here, as they are read.
"""

import shutil
from importlib.metadata import version as installed_version
from pathlib import Path

project = html_title = "numpyro_vpsa"
release = installed_version(project)
extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
root_doc = "README"
include_patterns = ["README.md", "CHANGELOG.md", "docs/*.md", "examples/*.md", "examples/*.ipynb"]
exclude_patterns = [".*", "build"]

html_theme = "furo"
html_show_copyright = False
html_copy_source = False
myst_fence_as_directive = ["math"]
myst_heading_anchors = 3
nb_execution_mode = "off"  # the notebooks store their outputs
nb_merge_streams = True
autodoc_member_order = "bysource"
autodoc_preserve_defaults = True
autodoc_typehints = "none"
napoleon_use_ivar = True

NAVIGATION = {
    "Start here": ["getting-started", "models", "dynamics"],
    "Guides": [
        "mixed",
        "networks",
        "particles",
        "time",
        "posteriors",
        "predictive",
        "../examples/README",
    ],
    "Topics": [
        "data",
        "phases",
        "porting",
        "stein",
        "saving",
        "scaling",
        "diagnostics",
        "troubleshooting",
    ],
    "Reference": ["method", "glossary", "api", "benchmarks", "../CHANGELOG"],
    "Developing": ["code", "extending"],
}
# Public in name only: other modules call them, or NumPyro's MCMC does.
INTERNAL = (
    "solve, prepare, of, shapes, has_evidence, shared_values, shared_errors, pooled_params, "
    "pooled_free_energy, refresh"
)
API = f"""
```{{eval-rst}}
.. automodule:: numpyro_vpsa
   :members:
   :inherited-members: Kernel, MCMCKernel, tuple, BaseException
   :exclude-members: {INTERNAL}
```
"""


def toctree(pages, option):
    return "\n".join(["\n```{toctree}", ":hidden:", option, "", *pages, "```\n"])


def complete_page(app, name, source):
    if name == root_doc:
        for caption, pages in NAVIGATION.items():
            source[0] += toctree([f"docs/{page}" for page in pages], f":caption: {caption}")
    elif name == "examples/README":
        source[0] += toctree(["*"], ":glob:")
    elif name == "docs/api":
        source[0] += API


def add_index(app, error):
    front = Path(app.outdir, f"{root_doc}.html")
    if front.exists():
        shutil.copy(front, front.with_name("index.html"))


def setup(app):
    app.connect("source-read", complete_page)
    app.connect("build-finished", add_index)
