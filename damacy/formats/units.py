"""The units of length and time that OME-Zarr allows, and their usual short forms."""

from __future__ import annotations

_SMALL = "milli", "micro", "nano", "pico", "femto", "atto", "zepto", "yocto"
_LARGE = "kilo", "mega", "giga", "tera", "peta", "exa", "zetta", "yotta"
_PREFIXES = (
    {"": 1.0, "deci": 0.1, "centi": 0.01, "hecto": 100.0}
    | {prefix: 1000.0**-power for power, prefix in enumerate(_SMALL, 1)}
    | {prefix: 1000.0**power for power, prefix in enumerate(_LARGE, 1)}
)
_SHORT_PREFIXES = {"n": 1e-9, "u": 1e-6, "\u03bc": 1e-6, "m": 1e-3, "c": 0.01, "": 1.0, "k": 1e3}

_METERS = (
    {prefix + unit: size for prefix, size in _PREFIXES.items() for unit in ("meter", "metre")}
    | {f"{prefix}m": size for prefix, size in _SHORT_PREFIXES.items()}
    | {"angstrom": 1e-10, "micron": 1e-6, "parsec": 3.0856775814913673e16}
    | {"inch": 0.0254, "foot": 0.3048, "yard": 0.9144, "mile": 1609.344}
)
_SECONDS = (
    {f"{prefix}second": size for prefix, size in _PREFIXES.items()}
    | {f"{prefix}s": size for prefix, size in _SHORT_PREFIXES.items()}
    | {"minute": 60.0, "min": 60.0, "hour": 3600.0, "h": 3600.0, "day": 86400.0}
)


def conversion(unit: str | None, to: str | None) -> float | None:
    """The factor from one unit to the other, if it is known. An absent unit is the other one."""
    if not unit or not to or unit == to:
        return 1.0
    for sizes in _METERS, _SECONDS:
        size, other = _size(unit, sizes), _size(to, sizes)
        if size and other:
            return size / other
    return None


def _size(unit: str, sizes: dict[str, float]) -> float | None:
    name = unit.strip().casefold()
    return sizes.get(name) or (sizes.get(name.removesuffix("s")) if len(name) > 3 else None)
