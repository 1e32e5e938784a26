"""The fields of OpenAI's and vLLM's requests that an item may set for itself."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, ValidationError

from dropgate.config.rows import decoded
from dropgate.errors import InputError
from dropgate.runtime.values import Frozen

OURS = ("model", "messages", "prompt", "stream", "n")
"""Which `extra_body` cannot set."""
Number = Annotated[
    float,
    BeforeValidator(lambda cell: re.sub(r"^(-?\d),(?=\d+$)", r"\1.", cell) if isinstance(cell, str) else cell),
    Field(allow_inf_nan=False),
]
Object = dict[str, Any]


class RequestFields(Frozen):
    response_format: Object | None = None
    structured_outputs: Object | None = None
    guided_json: Object | None = None
    guided_choice: list[str] | None = None
    guided_regex: str | None = None
    tool_choice: Literal["none", "auto", "required"] | Object | None = None
    parallel_tool_calls: bool | None = None
    temperature: Annotated[Number, Field(ge=0, le=2)] | None = None
    top_p: Annotated[Number, Field(gt=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    min_p: Annotated[Number, Field(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[Number, Field(gt=0)] | None = None
    presence_penalty: Annotated[Number, Field(ge=-2, le=2)] | None = None
    frequency_penalty: Annotated[Number, Field(ge=-2, le=2)] | None = None
    logit_bias: Object | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    min_tokens: Annotated[int, Field(ge=0)] | None = None
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: Object | None = None
    extra_body: Object | None = None
    """As in OpenAI's client: its keys stand beside the others in the request."""


FIELD_NAMES = tuple(RequestFields.model_fields)


def checked_fields(cells: Mapping[str, Any], where: str, *, has_tools: bool) -> dict[str, Any]:
    given = {name: cell if name == "guided_regex" else decoded(cell) for name, cell in cells.items()}
    extra = given.pop("extra_body") if isinstance(given.get("extra_body"), dict) else {}
    given |= {name: value for name, value in extra.items() if name not in OURS}
    try:
        known = RequestFields.model_validate({name: given[name] for name in given if name in FIELD_NAMES})
    except ValidationError as error:
        name, problem = str((first := error.errors()[0])["loc"][0]), first["msg"].lower()
        fix = f"It is sent with the request. If it means something else, give the task `ignore: [{name}]`."
        raise InputError(f"{where}: {name} is {given[name]!r:.60}: {problem}.", fix) from None
    fields = {
        name: value for name, value in (given | known.model_dump(exclude_unset=True)).items() if value is not None
    }
    if not has_tools:  # vLLM refuses these without tools, though they then ask for nothing.
        fields.pop("parallel_tool_calls", None)
        if fields.pop("tool_choice", "none") not in ("none", "auto"):
            raise InputError(f"{where}: tool_choice asks for a call, and the item has no tools.")
    return fields


def wants_json(fields: Mapping[str, Any]) -> bool:
    formatted = fields.get("response_format", {}).get("type") in ("json_object", "json_schema")
    return (
        formatted or "guided_json" in fields or bool({"json", "json_object"} & {*fields.get("structured_outputs", ())})
    )
