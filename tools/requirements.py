"""Usage: requirements.py EXTRA...  Prints what the build and these extras need."""

import sys
from pathlib import Path

if sys.version_info >= (3, 11):
    import tomllib
else:
    from pip._vendor import tomli as tomllib

settings = tomllib.loads(Path("pyproject.toml").read_text())
groups = [settings["build-system"]["requires"]]
groups += [settings["project"]["optional-dependencies"][name] for name in sys.argv[1:]]
print(*sorted({name for group in groups for name in group}), sep="\n")
