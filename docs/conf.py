"""Sphinx's settings. `scripts/docs` builds the site.

The source folder is the repository's root, so that a link such as `../CHANGELOG.md` means the same
on GitHub and in the site.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent / "_site"))

project = html_title = "ExecuTorch Explorer"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "generated"]

root_doc = "docs/index"
include_patterns = ["CHANGELOG.md", "CONTRIBUTING.md", "docs/**.md"]
# Sphinx would otherwise walk through the virtual environments.
exclude_patterns = [".*", "explorer", "docs/_build"]

myst_heading_anchors = 4
myst_enable_extensions = ["deflist"]
# They would turn the `--` of a flag into a dash.
smartquotes = False

# Docstrings put code in single backticks, as Markdown does.
default_role = "literal"
add_module_names = False
autodoc_member_order = "bysource"
autodoc_typehints = "none"
napoleon_custom_sections = [("Attributes", "params_style")]
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_static_path = ["_site/style.css"]
html_css_files = ["style.css"]
html_copy_source = html_show_copyright = html_use_index = html_domain_indices = False
# The first sends a visitor from the site's root to `docs/index.html`.
html_extra_path = ["_site/index.html"]
if (Path(__file__).parent / "_build/gallery").exists():
    html_extra_path.append("_build/gallery")
