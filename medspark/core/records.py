"""Convert stored records to and from JSON values.

A record is a dataclass whose fields are `Annotated[T, Field(alias=KEY)]`, so that renaming a field changes no stored
key. Its version is the `format` of the workspace or the model file that holds it.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

from pydantic import TypeAdapter

_get_adapter: Callable[[type], TypeAdapter[Any]] = cache(TypeAdapter)


def dump_record(record: object) -> dict[str, Any]:
    """Return the JSON value of `record`, with its stored keys."""
    document: dict[str, Any] = _get_adapter(type(record)).dump_python(record, mode="json", by_alias=True)
    return document


def parse_record[T](record_type: type[T], document: Any) -> T:
    """Return the record in the JSON value `document`. Raises `ValueError` if it does not match `record_type`."""
    record: T = _get_adapter(record_type).validate_python(document)
    return record
