"""The public names, with their signatures, stay as public_names.txt has them.

After an addition, run this file to write that one again. Exported programs hold the operators'
schemas, so a new argument goes at the end, with a default.
"""

import inspect
from pathlib import Path

import cattn
import cattn.distributed
import cattn.ops

RECORD = Path(__file__).with_name("public_names.txt")


def signature(function):
    """Annotations may change, and print differently in each Python."""
    given = inspect.signature(function).parameters.values()
    return inspect.Signature([x.replace(annotation=x.empty) for x in given])


def describe(name, value):
    if hasattr(value, "_schema"):
        yield f"{name} = {value._schema}"
    elif not callable(value):
        yield name
    else:
        yield f"{name}{signature(value)}"
    for member, inner in sorted(vars(value).items()) if inspect.isclass(value) else []:
        if not member.startswith("_") and member not in getattr(value, "_fields", ()):
            yield from describe(f"{name}.{member}", inner)


def public_names():
    return [
        line
        for module in (cattn, cattn.distributed, cattn.ops)
        for name in sorted(module.__all__)
        for line in describe(f"{module.__name__}.{name}", getattr(module, name))
    ]


def test_the_names_and_signatures_are_those_on_record():
    assert public_names() == RECORD.read_text().splitlines()


def test_no_other_name_looks_public():
    names = [name for name, value in vars(cattn).items() if not inspect.ismodule(value)]
    assert {name for name in names if not name.startswith("_")} <= set(cattn.__all__)


if __name__ == "__main__":
    RECORD.write_text("\n".join(public_names()) + "\n")
