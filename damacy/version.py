"""The versions of damacy, and of the packages beside it."""

__version__ = "0.1.0"


def installed(*names: str) -> dict[str, str]:
    """The version of each of these packages that is installed."""
    from importlib import metadata  # slow to import

    found = {name: next(iter(metadata.distributions(name=name)), None) for name in names}
    return {name: each.version for name, each in found.items() if each}
