"""The site's settings. `./run docs` builds it.

The source folder is the repository's root, so that one link works here and on a git host. The pages
hold no Sphinx markup: the table of contents and the API reference are added as they are read.
"""

import dataclasses
import functools
import inspect
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from sphinx.application import Sphinx
from sphinx.util import logging
from sphinx.util.inspect import stringify_signature

import moe_jax

project = "moe-jax"
release = moe_jax.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]

root_doc = "README"
include_patterns = ["README.md", "BUILD_NOTES.md", "CHANGELOG.md", "docs/**.md"]
exclude_patterns = [".*", "build"]  # Or the search for pages walks through every environment.
myst_heading_anchors = 4
smartquotes_action = "D"  # Only dashes. Docstrings quote strings that readers copy.

default_role = "code"  # Docstrings put code in single backticks.
autodoc_typehints = "none"  # Many of the types are private aliases. The docstrings describe them.
autodoc_preserve_defaults = True
autodoc_inherit_docstrings = False
napoleon_use_ivar = True
python_maximum_signature_line_length = 100
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = f"moe-jax {release}"
html_show_copyright = False
html_copy_source = False

_API_PAGE = "docs/api"


def _public_modules(module: ModuleType = moe_jax) -> Iterator[ModuleType]:
    yield module
    for name in module.__all__:
        if inspect.ismodule(value := getattr(module, name)):
            yield from _public_modules(value)


def _public_names(module: ModuleType) -> list[str]:
    return [name for name in module.__all__ if not inspect.ismodule(getattr(module, name))]


def _methods(cls: type) -> list[str]:
    """The public methods and properties that moe-jax defines, without those of Flax's bases."""
    kinds = property | functools.cached_property | classmethod | staticmethod
    return sorted(
        {
            name
            for base in cls.__mro__
            if base.__module__.startswith("moe_jax.")
            for name, member in vars(base).items()
            if name == "__call__" or not name.startswith("_")
            if inspect.isfunction(member) or isinstance(member, kinds)
            if name not in getattr(cls, "__dataclass_fields__", ())
            if not any(hasattr(other, name) for other in _flax_bases(cls)) or name == "__call__"
        }
    )


def _flax_bases(cls: type) -> list[type]:
    return [base for base in cls.__mro__ if base.__module__.startswith("flax.")]


def _directives(module: ModuleType, name: str) -> Iterator[str]:
    value = getattr(module, name)
    if inspect.isclass(value):
        yield f".. autoclass:: {name}\n"
        for method in _methods(value):
            is_method = inspect.isroutine(getattr(value, method))
            yield f"   .. {'automethod' if is_method else 'autoproperty'}:: {method}\n"
    elif callable(value):
        yield f".. autofunction:: {name}\n"
    else:  # A constant has no docstring of its own.
        yield f".. py:data:: {name}\n   :value: {value!r}\n"


def _api_reference() -> Iterator[str]:
    for module in _public_modules():
        yield f"\n## `{module.__name__}`\n\n```{{eval-rst}}\n.. automodule:: {module.__name__}\n"
        for name in _public_names(module):
            yield from _directives(module, name)
        yield "```\n"


def _contents(readme: str) -> Iterator[str]:
    """The pages in the README's table, in its order. Sphinx warns of a page that is left out."""
    yield "\n```{toctree}\n:hidden:\n"
    yield from re.findall(r"^\| \[[^]]+\]\(([\w/-]+)\.md\)", readme, re.MULTILINE)
    yield "```\n"


def _extend_page(app: Sphinx, page: str, source: list[str]) -> None:
    if page == root_doc:
        source[0] += "\n".join(_contents(source[0]))
    elif page == _API_PAGE:
        source[0] += "\n".join(_api_reference())


def _signature(app: Sphinx, kind: str, name: str, value: Any, *_: Any) -> tuple[str, None] | None:
    """A class's own `__init__`, which the metaclass of NNX would hide behind `*args, **kwargs`."""
    if kind != "class" or not dataclasses.is_dataclass(value):
        return None
    _, *parameters = inspect.signature(value.__init__).parameters.values()
    text = stringify_signature(inspect.Signature(parameters), show_annotation=False)
    text = re.sub(r"<class 'jax\.numpy\.(\w+)'>", r"jnp.\1", text)
    return re.sub(r"<(?:<locals>|[^<>])*>|\bEllipsis\b", "...", text), None


def _tidy(app: Sphinx, kind: str, name: str, value: Any, options: Any, lines: list[str]) -> None:
    """Drops attributes' types, and keeps a description such as "E." from becoming a list."""
    kept = (line for line in lines if not line.startswith(":vartype "))
    lines[:] = [re.sub(r"^(:\w+ \w+: | +)(?=[A-Z]\.$)", r"\1\\", line) for line in kept]


def _finish(app: Sphinx, error: Exception | None) -> None:
    if error or app.builder.name != "html":
        return
    shutil.copy(Path(app.outdir, f"{root_doc}.html"), Path(app.outdir, "index.html"))
    documented = app.env.domains["py"].objects
    for module in _public_modules():
        for name in _public_names(module):
            if f"{module.__name__}.{name}" not in documented:
                logging.getLogger(__name__).warning(f"{module.__name__}.{name} has no entry.")


def setup(app: Sphinx) -> None:
    app.connect("source-read", _extend_page)
    app.connect("autodoc-process-signature", _signature)
    app.connect("autodoc-process-docstring", _tidy, priority=600)  # After Napoleon.
    app.connect("build-finished", _finish)
