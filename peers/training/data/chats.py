"""Converts the common chat formats into the one that chat templates take."""

from typing import Any, NamedTuple

from swarmpulse.peers.training.data import columns
from swarmpulse.peers.training.data.columns import (
    Fields,
    as_text,
    collection_in,
    fields_of,
    first_of,
    is_blank,
    is_message,
    parsed,
    rating_in,
    reasoning_in,
)
from swarmpulse.peers.training.data.findings import Skip

MOST_MESSAGES = 10_000
WITH_MEDIA = "with a picture, sound or video"

Message = dict[str, Any]

_TEXT_PARTS = ("text", "input_text", "output_text")
_TOOL_PARTS = ("tool_use", "tool_result")
_MEDIA_PARTS = ("image", "image_url", "input_image", "audio", "input_audio", "video", "video_url", "file")
_PARTS = (*_TEXT_PARTS, *_TOOL_PARTS, *_MEDIA_PARTS, "thinking")
_NO = (0, "0", "0.0", "false", "False", "FALSE")


class Chat(NamedTuple):
    """A normalised chat. Each message has `role` and `content`. An answer may have `reasoning` and `tool_calls` too."""

    messages: list[Message]
    answers: list[int]
    """The indices of the messages that the model learns. The last message is one of them."""
    tools: list[Any]


def role_of(turn: object) -> str:
    role = _own_role(fields_of(turn))
    return columns.ROLES.get(role, role)


def as_context(turns: list[Any]) -> list[Any]:
    """Copies of the messages with weight 0, so that the model reads them but does not learn them."""
    return [fields_of(turn) | {"weight": 0} for turn in turns]


def chat_of(turns: list[Any], tools: object = None) -> Chat:
    """The normalised chat for a list of messages in any known format. Raises `Skip`."""
    if len(turns) > MOST_MESSAGES:
        raise Skip(f"with over {MOST_MESSAGES:,} messages")
    if not all(map(is_message, turns)):
        raise Skip("of no known kind")
    messages: list[Message] = []
    answers = []
    for turn in map(fields_of, turns):
        message = _message(turn)
        if messages and is_only_calls(message) and "tool_calls" in messages[-1]:  # parallel tool calls are one turn
            messages[-1]["tool_calls"] += message["tool_calls"]
            continue
        says_something = not is_blank(message["content"]) or "tool_calls" in message
        if message["role"] == "assistant" and says_something and not _is_masked(turn):
            answers.append(len(messages))
        messages.append(message)
    if not answers:
        raise Skip("without an answer")
    has_them_written_out = messages[0]["role"] == "system" and "<tools>" in messages[0]["content"]
    return Chat(messages[: answers[-1] + 1], answers, [] if has_them_written_out else _tools(tools))


def is_only_calls(message: Message) -> bool:
    return "tool_calls" in message and is_blank(message["content"])


def content_of(value: object) -> str:
    """A message's content as text. A list of typed parts gives its text parts, and other values JSON. Raises `Skip`."""
    if isinstance(value, str):
        return as_text(value)
    if isinstance(value, bytes):
        raise Skip("with content that is not text")
    if not (parts := _parts(value)):
        return "" if is_blank(value) and not isinstance(value, list | dict) else as_text(value)
    if any(part["type"] in _MEDIA_PARTS for part in parts):
        raise Skip(WITH_MEDIA)
    if any(part["type"] in _TOOL_PARTS for part in parts):
        raise Skip("with tool_use parts in place of tool_calls")
    return "".join(as_text(part.get("text") or "") for part in parts if part["type"] in _TEXT_PARTS)


def _is_masked(turn: Fields) -> bool:
    rating = rating_in(turn)
    is_off = any(turn.get(name) in _NO for name in ("weight", "train", "training")) or turn.get("masked") is True
    return is_off or (rating is not None and not rating[1])


def _parts(value: object) -> list[Fields]:
    """The value as a list of typed content parts, or an empty list if it is not one."""
    if isinstance(value, str):
        return []
    parts: list[Any] = value if isinstance(value, list) else [value]
    return parts if all(isinstance(part, dict) and part.get("type") in _PARTS for part in parts) else []


def _own_role(turn: Fields) -> str:
    return str(turn.get("role") or turn.get("from")).strip().lower()


def _message(turn: Fields) -> Message:
    if collection_in(turn, turn.keys() & columns.MEDIA) is not None:
        raise Skip(WITH_MEDIA)
    role = _own_role(turn)
    said = next((turn[name] for name in ("content", "value", "text") if turn.get(name) is not None), None)
    calls = collection_in(turn, ("tool_calls", "function_call"))
    if role in ("function_call", "tool_call"):  # ShareGPT gives a call a turn of its own
        said, calls = None, said
    message: Message = {"role": columns.ROLES.get(role, role), "content": "" if is_blank(said) else content_of(said)}
    if message["role"] == "tool":
        return message | {name: as_text(turn[name]) for name in ("name", "tool_call_id") if turn.get(name)}
    if message["role"] == "assistant":
        thoughts = [part.get("thinking") for part in _parts(said) if part["type"] == "thinking"]
        if (reasoning := reasoning_in(turn) or next(iter(thoughts), None)) and "</think>" not in message["content"]:
            message["reasoning"] = content_of(reasoning)
        if calls and (listed := _listed(calls)):
            message["tool_calls"] = list(map(_call, listed))
    return message


def _listed(value: object) -> list[Any]:
    value = parsed(value)
    return list(map(parsed, value)) if isinstance(value, list) else [value]


def _call(call: object) -> Fields:
    fields = fields_of(call)
    function = fields_of(fields.get("function")) or fields
    given = first_of(function, ("arguments", "parameters")) or {}
    arguments = parsed(_without_nulls(given))
    if not isinstance(function.get("name"), str) or not isinstance(arguments, dict):
        raise Skip("with a tool call that lacks a name, or an object of arguments")
    named = {"id": as_text(fields["id"])} if fields.get("id") else {}
    return {**named, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _tools(given: object) -> list[Any]:
    tools = [] if is_blank(given) else _without_nulls(_listed(given))
    if not all(isinstance(tool, dict) for tool in tools):
        raise Skip("with tools that are not JSON objects")
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]


def _without_nulls(value: Any) -> Any:
    """Drops null entries at any depth. Parquet adds them, to give each object the keys of all the others."""
    if isinstance(value, dict):
        return {key: _without_nulls(inner) for key, inner in value.items() if inner is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
