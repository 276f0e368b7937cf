"""Which packages are installed, without importing them."""

from importlib import metadata


def installed(package: str) -> str | None:
    return next((each.version for each in metadata.distributions(name=package)), None)
