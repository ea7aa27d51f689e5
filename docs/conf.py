"""Sphinx's settings. The source folder is the repository, so that links work as they do in it."""

import re

project = html_title = "txcoord"
extensions = ["myst_parser", "sphinx.ext.autodoc"]
root_doc = "docs/index"
include_patterns = ["README.md", "CHANGELOG.md", "docs/**", "examples/*/README.md"]
exclude_patterns = [".*", "site", "**/node_modules"]
myst_heading_anchors = 3
smartquotes = False
highlight_language = "text"

html_theme = "furo"
html_extra_path = ["_site"]
html_copy_source = False
html_show_copyright = False

# Docstrings mark code with single backticks.
default_role = "literal"
autodoc_default_options = {"members": True, "undoc-members": True, "show-inheritance": True}
autodoc_member_order = "bysource"
autodoc_inherit_docstrings = False
autodoc_preserve_defaults = True
add_module_names = False
python_use_unqualified_type_names = True
maximum_signature_line_length = 80
toc_object_entries_show_parents = "hide"


def add_navigation(app, name, source):
    """Makes the sidebar from the index's tables. A page that they lack fails the build."""
    if name != root_doc:
        return
    for section in source[0].split("\n## ")[1:]:
        caption = section.partition("\n")[0]
        rows = re.findall(r"^\| \[(.+?)\]\((.+?)\.md\)", section, re.MULTILINE)
        pages = "\n".join(f"{title} <{path}>" for title, path in rows)
        source[0] += f"\n```{{toctree}}\n:hidden:\n:caption: {caption}\n\n{pages}\n```\n"


def hide_factories(app, kind, name, thing, options, signature, returns):
    """A dataclass shows a default as `<factory>`, which Sphinx cannot parse."""
    return signature and signature.replace("<factory>", "..."), returns


def setup(app):
    app.connect("autodoc-process-signature", hide_factories)
    app.connect("source-read", add_navigation)
