"""One form for tools and for calls of them, however a file spells them."""

import reprlib
from contextlib import suppress
from typing import Any

from batchspec.fast.core.records import BadRow, decoded, first_of
from batchspec.spec.shapes import JsonObject

CALL_ID = ("id", "call_id", "tool_use_id", "toolUseId")
_ARGUMENTS = ("arguments", "parameters", "args", "input")
_HOLDERS = ("tools", "functionDeclarations", "function_declarations", "toolSpec")  # Gemini's and Bedrock's.
_SCHEMAS = ("input_schema", "inputSchema")  # Anthropic's and Bedrock's names for the parameters.


def read_call(given: Any) -> JsonObject:
    call = decoded(given, "tool call")
    if isinstance(call, dict) and call.get("function") is None:
        function = {"name": call.get("name"), "arguments": first_of(call, _ARGUMENTS)}
        call = {"id": first_of(call, CALL_ID), "function": function}
    function = decoded(call["function"], "tool call") if isinstance(call, dict) else {}
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRow(f"a tool call is {reprlib.repr(given)}, and needs a 'name' and 'arguments'")
    arguments = first_of(function, _ARGUMENTS) or {}
    with suppress(BadRow):  # A model's call need not be sound JSON.
        arguments = decoded(arguments, "")
    others = {key: value for key, value in call.items() if value is not None}
    return {"type": "function"} | others | {"function": {"name": function["name"], "arguments": arguments}}


def read_tools(given: Any, wraps: bool) -> list[JsonObject] | None:
    """`wraps` puts a bare function into the form that OpenAI's layout and most templates have."""
    given, tools = decoded(given or None, "'tools'") or [], list[JsonObject]()
    for each in given if isinstance(given, list) else [given]:
        tool = _without_nulls(decoded(each, "tool"))
        if not isinstance(tool, dict):
            raise BadRow("its 'tools' must be a list of objects")
        if (held := first_of(tool, _HOLDERS)) is not None:
            tools += read_tools(held, wraps=True) or []
        elif isinstance(schema := first_of(tool, _SCHEMAS), dict):
            function = {key: value for key, value in tool.items() if key not in _SCHEMAS}
            tools.append(
                {"type": "function", "function": function | {"parameters": schema.get("json", schema)}}
            )
        else:
            tools.append({"type": "function", "function": tool} if wraps and "function" not in tool else tool)
    return tools or None


def _without_nulls(schema: Any) -> Any:
    """A table gives each tool the keys of all the others, as nulls. In a schema, only these two may be null."""
    if not isinstance(schema, dict):
        return schema
    return {
        key: value if key in ("default", "const") else _without_nulls(value)
        for key, value in schema.items()
        if value is not None or key in ("default", "const")
    }
