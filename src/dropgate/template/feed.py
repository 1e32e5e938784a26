"""What vLLM does to a request's messages before the template sees them (0.32, `renderers/hf.py`, `chat_utils.py`)."""

import json
from collections.abc import Iterator
from typing import Literal

from jinja2 import nodes

from dropgate.template.conversations import Conversation, Message

ContentFormat = Literal["string", "openai"]


def content_format(tree: nodes.Template) -> ContentFormat:
    """`openai` (lists of parts) when the template loops over a message's content."""
    lists = {"messages"}
    assignments = list(tree.find_all(nodes.Assign))
    while new := [a for a in assignments if _name(_core(a.node)) in lists and _name(a.target) not in lists]:
        if any(_name(assignment.target) is None for assignment in new):
            return "string"  # vLLM's own search gives up on such a template.
        lists |= {str(_name(assignment.target)) for assignment in new}
    loops = list(tree.find_all(nodes.For))
    messages = {_name(loop.target) for loop in loops if _name(_core(loop.iter)) in lists}
    if None in messages:
        return "string"

    def is_content(node: nodes.Node) -> bool:
        node = _core(node)
        if isinstance(node, nodes.Getitem):
            return _name(node.node) in messages and getattr(node.arg, "value", None) == "content"
        return isinstance(node, nodes.Getattr) and _name(node.node) in messages and node.attr == "content"

    in_macros = set()
    for macro in tree.find_all(nodes.Macro):
        given_content = {parameter for parameter, value in _arguments(tree, macro) if is_content(value)}
        for loop in macro.find_all(nodes.For):
            in_macros.add(id(loop))
            if _name(loop.iter) in given_content:
                return "openai"
    found = any(
        is_content(loop.iter) or (_name(loop.iter) == "content" and id(loop) not in in_macros) for loop in loops
    )
    return "openai" if found else "string"


def messages_for(conversation: Conversation, form: ContentFormat) -> list[Message]:
    fed = []
    for message in conversation.messages:
        content = message["content"]
        parts = content if isinstance(content, list) else [] if content is None else [{"type": "text", "text": content}]
        as_parts = form == "openai" and message["role"] != "tool"
        changed: Message = {"content": parts if as_parts else "\n".join(part["text"] for part in parts)}
        if conversation.as_written and content is None:
            changed = {}
        if "tool_calls" in message and not (conversation.as_written and content is not None):
            changed["tool_calls"] = [_with_parsed_arguments(call) for call in message["tool_calls"]]
        fed.append(message | changed)
    return fed


def _with_parsed_arguments(call: Message) -> Message:
    return call | {"function": call["function"] | {"arguments": json.loads(call["function"]["arguments"])}}


def _name(node: nodes.Node) -> str | None:
    return node.name if isinstance(node, nodes.Name) else None


def _core(node: nodes.Node) -> nodes.Node:
    """The expression under any filters, tests and slices."""
    sliced = isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Slice)
    inner = getattr(node, "node", None) if sliced or isinstance(node, nodes.Filter | nodes.Test) else None
    return node if inner is None else _core(inner)


def _arguments(tree: nodes.Template, macro: nodes.Macro) -> Iterator[tuple[str, nodes.Node]]:
    for call in tree.find_all(nodes.Call):
        if _name(call.node) == macro.name:
            yield from zip((parameter.name for parameter in macro.args), call.args, strict=False)
            yield from ((keyword.key, keyword.value) for keyword in call.kwargs)
