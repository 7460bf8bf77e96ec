"""Prepare what is read from the source for the API reference."""

import re
from contextlib import suppress
from typing import Any

import griffe

ARGUMENTS = re.compile(r"^([a-z_]\w*(?:, \w+)*): ", re.MULTILINE)


class PlainText(griffe.Extension):
    """Turns our docstrings into Markdown. Their indented formulas already are code blocks."""

    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring:
            obj.docstring.value = "\n\n".join(map(_as_markdown, obj.docstring.value.split("\n\n")))


class DefaultValues(griffe.Extension):
    """Shows the value of a default that is given by one of our constants, which users can't look up."""

    def on_function(self, *, func: griffe.Function, **_: Any) -> None:
        for parameter in func.parameters:
            if isinstance(name := parameter.default, griffe.ExprName) and name.name.isupper():
                with suppress(KeyError):  # not every kind of assignment is read
                    value = func.modules_collection[name.canonical_path].value
                    is_marked = str(value).startswith("_Default")  # a number in a private subclass
                    parameter.default = value.arguments[0] if is_marked else value


class Primitives(griffe.Extension):
    """Gives a primitive its caller's signature. The source has that of its rule, with the result first."""

    def on_function(self, *, func: griffe.Function, **_: Any) -> None:
        if any(decorator.callable_path.endswith(".primitive") for decorator in func.decorators):
            del func.parameters[0]

    def on_module_members(self, *, mod: griffe.Module, **_: Any) -> None:
        for name, attribute in list(mod.members.items()):
            if call := re.fullmatch(r"primitive\(.*\)\((\w+)\)", str(vars(attribute).get("value"))):
                rule = mod[call[1]]
                parameters = griffe.Parameters(*list(rule.parameters)[1:])
                mod.set_member(name, griffe.Function(name, parameters=parameters, docstring=rule.docstring))


def _as_markdown(paragraph: str) -> str:
    if paragraph.startswith(">>>"):
        return f"```pycon\n{paragraph}\n```"
    if ARGUMENTS.match(paragraph):
        return ARGUMENTS.sub(lambda names: "- " + re.sub(r"\w+", r"`\g<0>`", names[0]), paragraph)
    return paragraph
