"""The manual, from the README, the changelog and docs/. docs/architecture.md has the command that builds it.

The source folder is the repository's root, so that a page's links work both there and here.
"""

import inspect
import re
import shutil
from pathlib import Path

from docutils import nodes
from sphinx import addnodes

import jaxobj as jo

project = html_title = "jaxobj"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
root_doc = "README"
include_patterns = ["README.md", "CHANGELOG.md", "docs/*.md"]
exclude_patterns = [".*", "build"]  # so that a virtual environment is not walked
nitpicky = True
smartquotes = False
myst_heading_anchors = 3
html_theme = "furo"
html_copy_source = html_show_copyright = False
autodoc_typehints = "none"
napoleon_use_param = False
napoleon_custom_sections = [("Attributes", "params_style")]
toc_object_entries_show_parents = "hide"
default_role = "name"


def _entry(name):
    if name.startswith("plot."):
        directive = f"autofunction:: jaxobj.{name}"
    elif "." in name:
        directive = f"automethod:: jaxobj.{name}"
    elif callable(value := getattr(jo, name)):
        directive = f"auto{'class' if inspect.isclass(value) else 'function'}:: jaxobj.{name}"
    else:
        directive = f"py:data:: jaxobj.{name}\n\n   " + inspect.getdoc(type(value)).replace("\n", "\n   ")
    return f"```{{eval-rst}}\n.. {directive}\n```\n"


def _complete_page(app, page, source):
    """Keep the pages plain Markdown: the README's links give the contents, and a line of names gives their entries."""
    if page == root_doc:
        listed = re.findall(r"^\| \[.*?\]\(([\w/-]+)\.md\)", source[0], re.M)
        source[0] += "\n".join(["\n```{toctree}", ":hidden:", *listed, "```"])
    elif page == "docs/reference":
        source[0] = re.sub(
            r"^Names: .*",
            lambda line: "\n".join(map(_entry, re.findall(r"`([\w.]+)`", line[0]))),
            source[0],
            flags=re.M,
        )


def _as_rst(app, what, name, value, options, lines):
    """Bars are absolute values, and a result is described on the line of its heading."""
    for i, line in enumerate(lines):
        if line.startswith(">>>"):
            break
        lines[i] = re.sub(r"^Returns: ", ":Returns: ", line).replace("|", r"\|")


def _signature(app, what, name, value, options, signature, result):
    """Users build only the classes that are tuples."""
    if signature is None:
        return None
    is_internal = what == "class" and not issubclass(value, tuple)
    return "" if is_internal else signature.replace("<function weights>", "weights"), None


def _name_role(role, raw, text, line, inliner):
    """Backticks mark code, which links to its entry if it is a public name and not as likely an argument."""
    code, name = nodes.literal(raw, text), text.removeprefix("jo.")
    if name not in jo.__all__ or text == "objective":
        return [code], []
    return [addnodes.pending_xref(raw, code, refdomain="py", reftype="obj", reftarget=f"jaxobj.{name}")], []


def _front_page(app, error):
    if error is None and app.builder.name == "html":
        shutil.copy(Path(app.outdir, "README.html"), Path(app.outdir, "index.html"))


def setup(app):
    app.add_role("name", _name_role)
    app.connect("source-read", _complete_page)
    app.connect("autodoc-process-docstring", _as_rst, priority=0)
    app.connect("autodoc-process-signature", _signature)
    app.connect("build-finished", _front_page)
