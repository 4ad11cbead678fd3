"""Dataclasses that describe a network, and their form in a file."""

from dataclasses import fields
from typing import Any

_CLASSES: dict[str, type] = {}


class Config:
    """A dataclass of JSON values and other configs. Files know it by its class name, not by its module."""

    def __init_subclass__(cls) -> None:
        _CLASSES[cls.__name__] = cls


def encode(value: Any) -> Any:
    """`value` as JSON, with each config as {"class": its name, "fields": its fields}."""
    if isinstance(value, Config):
        own = {field.name: getattr(value, field.name) for field in fields(value)}  # type: ignore[arg-type]
        return {"class": type(value).__name__, "fields": encode(own)}
    if isinstance(value, dict):
        return {key: encode(item) for key, item in value.items()}
    return [encode(item) for item in value] if isinstance(value, list | tuple) else value


def decode(value: Any) -> Any:
    """The inverse of `encode`."""
    if (
        isinstance(value, dict)
        and isinstance(value.get("class"), str)
        and value.keys() == {"class", "fields"}
    ):
        return _CLASSES[value["class"]](**decode(value["fields"]))
    if isinstance(value, dict):
        return {key: decode(item) for key, item in value.items()}
    return [decode(item) for item in value] if isinstance(value, list) else value
