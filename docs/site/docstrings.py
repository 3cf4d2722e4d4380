"""Makes a page of Markdown from each public function's docstring."""

import inspect
import re
import textwrap
from typing import Any, get_origin

import jax
import jax.numpy as jnp

import minopt
from minopt import interop, kit, meta

MODULES = [minopt, kit, kit.ops, interop, meta, meta.losses, meta.tasks]
# By full name. A function that two modules export is listed once, and a type alias not at all.
PUBLIC = {
    f"{module.__name__}.{name}": value
    for module in MODULES
    for name in module.__all__
    if getattr(value := getattr(module, name), "__module__", None) == module.__name__
    and not get_origin(value)
}
FUNCTIONS = {name: value for name, value in PUBLIC.items() if not inspect.isclass(value)}
ARGUMENTS = {name for f in FUNCTIONS.values() for name in inspect.signature(f).parameters}
NAMES_OF_DEFAULTS = FUNCTIONS | {"jax.remat": jax.remat, "jnp.float32": jnp.float32, "...": ...}
FENCE = re.compile(r"(^```.*?^```$)", re.DOTALL | re.MULTILINE)


def link_names(text: str) -> str:
    """Returns the Markdown with a link on each name of a public function, and each call of one."""

    def link(match: re.Match[str]) -> str:
        name, parenthesis, _ = (match["code"] or "").partition("(")
        found = [full for full in PUBLIC if f".{full}".endswith(f".{name}")]
        if not found or (name in ARGUMENTS and not parenthesis):  # Such as `momentum`.
            return match[0]
        return f"[{match[0]}](/api/{found[0]}.md)"

    # Headings and links are matched only so that the code in them is passed over.
    pattern = re.compile(r"^#.*|\[[^\]]*\]\([^)]*\)|`(?P<code>[^`]+)`", re.MULTILINE)
    parts = FENCE.split(text)
    parts[::2] = [pattern.sub(link, prose) for prose in parts[::2]]
    return "".join(parts)


def signature(function: Any) -> str:
    """Returns the arguments as the reference writes them: no types, and defaults by name."""
    parameters = inspect.signature(function).parameters.values()
    shown = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    text = str(inspect.Signature(shown))
    for name, default in NAMES_OF_DEFAULTS.items():
        text = text.replace(repr(default), name)
    return text


def paragraph_as_markdown(paragraph: str) -> str:
    """Returns an example as a block of code, and `Args:` as a list of definitions."""
    if paragraph.startswith(">>>"):
        return f"```pycon\n{paragraph}\n```"
    heading, _, body = paragraph.partition("\n")
    if heading == "Returns:":
        return f"**Returns** {' '.join(body.split())}"
    if heading != "Args:":
        return paragraph
    definitions = ["**Arguments**"]
    for entry in re.split(r"\n(?=\S)", textwrap.dedent(body)):
        names, meaning = entry.split(":", 1)
        definitions.append(f"{names}\n: {' '.join(meaning.split())}")
    return "\n\n".join(definitions)


def as_markdown(value: Any) -> str:
    paragraphs = inspect.getdoc(value).split("\n\n")
    return link_names("\n\n".join(map(paragraph_as_markdown, paragraphs)))


def entry(directive: str, heading: str, value: Any) -> str:
    return f"````{{py:{directive}}} {heading}\n\n{as_markdown(value)}\n````\n\n"


def page(name: str) -> str:
    """Returns the page of a function, or of a class with its documented methods."""
    value = PUBLIC[name]
    if name in FUNCTIONS:
        return f"# {name}\n\n" + entry("function", name + signature(value), value)
    text = f"# {name}\n\n" + entry("class", name, value)
    for member_name, member in vars(value).items():
        if member_name.startswith("_") or not inspect.getdoc(member):
            continue
        if isinstance(member, property):
            text += entry("property", f"{name}.{member_name}", member)
        elif inspect.isfunction(member):
            text += entry("method", f"{name}.{member_name}{signature(member)}", member)
    return text


def index() -> str:
    """Returns a page with a table for each module, of its names and their first sentences."""
    text = "# All functions\n\n[The reference](/docs/reference.md) has these by topic.\n"
    for module in MODULES:
        text += f"\n## {module.__name__}\n\n| Name | Summary |\n|---|---|\n"
        for name, value in PUBLIC.items():
            if value.__module__ == module.__name__:
                summary = inspect.getdoc(value).splitlines()[0].replace("|", r"\|")
                text += f"| [`{name.rpartition('.')[2]}`]({name}.md) | {summary} |\n"
    return text
