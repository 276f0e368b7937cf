"""Our own version, and those of the installed packages, without importing them."""

from importlib import metadata

VERSION = "0.2.0"


def installed(package: str) -> str | None:
    return next((each.version for each in metadata.distributions(name=package)), None)
