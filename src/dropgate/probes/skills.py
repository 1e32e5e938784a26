"""What a slot may need besides chat: tool calls and JSON."""

import json

from dropgate.engine.client.api import Client
from dropgate.engine.client.responses import Completion
from dropgate.errors import RequestRefusedError
from dropgate.findings import Finding, block
from dropgate.probes.subject import STILL_REASONING, Subject
from dropgate.template.conversations import Message, assistant, tool, user

WEATHER = tool(
    "get_weather", "Gives the current temperature in a city.", {"city": {"type": "string", "description": "The city."}}
)
REQUESTS = (
    "What is the temperature in Paris right now? Use the tool.",
    "Call get_weather for Lisbon, then tell me the temperature.",
    "I need the current temperature in Oslo.",
)
TEMPERATURE = "17"
SCHEMA = {
    "type": "object",
    "properties": {"colour": {"enum": ["red", "green", "blue"]}, "certain": {"type": "boolean"}},
    "required": ["colour", "certain"],
    "additionalProperties": False,
}
ANSWER_TOKENS = 256


async def calls_tools(client: Client, subject: Subject) -> list[Finding]:
    """One whole exchange in three tries proves the plumbing. How often it calls rightly is the suite's question."""
    flaws = []
    for request in REQUESTS:
        try:
            flaw = await _exchange(client, subject, user(request))
        except RequestRefusedError as error:
            if error.status != 400:
                raise
            flaw = block("chat-refused", f"vLLM refuses a conversation with tools: {error.message}")
        if flaw is None:
            return []
        flaws.append(flaw)
    return flaws[:1]


async def _exchange(client: Client, subject: Subject, question: Message) -> Finding | None:
    reply = await subject.ask(client, [question], ANSWER_TOKENS, tools=[WEATHER])
    call = next(
        (call for call in reply.tool_calls if call.name == "get_weather" and "city" in _object(call.arguments)), None
    )
    if call is None:
        parser = subject.candidate.flags.text("--tool-call-parser")
        fix = "If the reply below is a call, name its parser with --vllm-arg=--tool-call-parser=NAME."
        return _cut(reply) or block(
            "no-tool-call", f"No tool call came that the {parser} parser could read.", fix, _shown(reply)
        )
    if reply.finish_reason == "length":
        fix = "Add the token that ends a call to eos_token_id in generation_config.json."
        return block("tool-end-not-stop", "The reply runs on past its tool call.", fix, _shown(reply))
    made = {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
    result = {"role": "tool", "tool_call_id": call.id, "name": call.name, "content": f'{{"celsius": {TEMPERATURE}}}'}
    messages = [question, assistant(None) | {"tool_calls": [made]}, result]
    answer = await subject.ask(client, messages, ANSWER_TOKENS, tools=[WEATHER])
    if TEMPERATURE in answer.text:
        return None
    message = f"The tool said {TEMPERATURE} degrees, and the next turn does not."
    return _cut(answer) or block(
        "tool-result-ignored", message, "Check how the template writes the tool role.", _shown(answer)
    )


async def follows_schema(client: Client, subject: Subject) -> list[Finding]:
    form = {"type": "json_schema", "json_schema": {"name": "answer", "schema": SCHEMA}}
    question = user('What colour is grass? Answer in JSON, with "colour" and "certain".')
    try:
        reply = await subject.ask(client, [question], ANSWER_TOKENS, response_format=form)
    except RequestRefusedError as error:
        if error.status != 400:
            raise
        return [block("schema-not-followed", f"vLLM refuses a JSON schema for this model: {error.message}")]
    answer = _object(reply.text)
    if (
        answer.get("colour") in ("red", "green", "blue")
        and isinstance(answer.get("certain"), bool)
        and len(answer) == 2
    ):
        return []
    fix = "Try another --structured-outputs-config.backend, or another --reasoning-parser."
    return [
        _cut(reply) or block("schema-not-followed", "The answer is not JSON of the schema given.", fix, _shown(reply))
    ]


def _cut(reply: Completion) -> Finding | None:
    return STILL_REASONING if reply.finish_reason == "length" and reply.reasoning and not reply.text else None


def _object(text: str) -> dict[str, object]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def _shown(reply: Completion) -> str:
    return (reply.text or reply.reasoning or str(reply.tool_calls))[:400]
