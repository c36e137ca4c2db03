"""The base of every request body. Only types are checked here; `validate_generate` checks ranges."""

from typing import Annotated, Any, ClassVar, TypeAlias, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

T = TypeVar("T")


def _whole(value: object) -> object:
    """JSON has one kind of number, so 40.0 is an integer."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


TokenId: TypeAlias = Annotated[int, Field(ge=-(2**31), lt=2**31)]
Int32: TypeAlias = Annotated[TokenId, BeforeValidator(_whole)]
Int64: TypeAlias = Annotated[int, Field(ge=-(2**63), lt=2**63), BeforeValidator(_whole)]
# Without fail_fast, a long list of wrong items would cost an error for each.
Items: TypeAlias = Annotated[list[T], Field(fail_fast=True)]
Entries: TypeAlias = Annotated[dict[str, T], Field(fail_fast=True)]
JsonObject: TypeAlias = dict[str, Any]


def optional(description: str) -> Any:
    return Field(None, description=description)


class Body(BaseModel):
    # null is the same as leaving a field out.
    model_config = ConfigDict(extra="allow", strict=True, allow_inf_nan=False, defer_build=True)

    # Unsupported fields that would change the answer. Each gets a 400, unless it has a value listed here.
    refused: ClassVar[dict[str, tuple[object, ...]]] = {}
    # Fields that are accepted and ignored, because they cannot change an answer.
    ignored: ClassVar[frozenset[str]] = frozenset()
