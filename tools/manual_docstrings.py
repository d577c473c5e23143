"""A Griffe extension that prepares the docstrings for the API reference."""

import re
from typing import Any

import griffe

EXAMPLE = re.compile(r"^Example:$", re.MULTILINE)


def is_shown(member: griffe.Object | griffe.Alias) -> bool:
    """Whether a class's member is public. Its fields are not listed here, since its docstring describes them."""
    if member.is_alias or (member.name.startswith("_") and not member.is_special):
        return False
    if member.docstring:
        return not member.docstring.value.startswith("For the library")
    return "property" in member.labels or member.name == "__init__"


class Reference(griffe.Extension):
    def on_package(self, *, pkg: griffe.Module, **kwargs: Any) -> None:
        self.prepare(pkg)

    def prepare(self, item: griffe.Object) -> None:
        if item.docstring:  # Only under this heading does Griffe take `>>>` for code.
            item.docstring.value = EXAMPLE.sub("Examples:", item.docstring.value)
        if item.is_class:
            if item.docstring:
                _ = item.docstring.parsed  # This reads the fields' types, while they are there.
            for name in [name for name, member in item.members.items() if not is_shown(member)]:
                item.del_member(name)
        for member in item.members.values():
            if isinstance(member, griffe.Object):
                self.prepare(member)
