"""The inside of the sandbox: renders every conversation with transformers' own renderer."""

import json
import resource
import signal
import sys
import time
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any
from unittest import mock

import jinja2
import psutil
from transformers.utils import chat_template_utils

from dropgate.runtime.values import GIB, MIB
from dropgate.template.conversations import CONVERSATIONS, Conversation
from dropgate.template.feed import ContentFormat, content_format, messages_for
from dropgate.template.rendering import Order, Render, Rendering
from dropgate.template.tokenizer import describe, is_the_configs, load_tokenizer

RENDER_CPU_S = 2
"""For one conversation. CPU time, so that a busy host does not get a template blamed."""
TOTAL_CPU_S = 30
MEMORY_BYTES = GIB
MAX_TEMPLATE_CHARACTERS = MIB
MAX_PROMPT_CHARACTERS = MIB
STAND_IN_TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}


class Runaway(BaseException):
    """Not an Exception, so that nothing on the way out can swallow it."""


class Renderer:
    def __init__(self, order: Order, tokenizer: Any) -> None:
        self._order = order
        self._tokenizer = tokenizer
        self._formats: dict[str, ContentFormat] = {}

    def format_of(self, template: str) -> ContentFormat:
        if template not in self._formats:
            try:
                environment = chat_template_utils._compile_jinja_template(template).environment
                self._formats[template] = content_format(environment.parse(template), self._order.release)
            except (jinja2.TemplateError, RecursionError, SyntaxError):
                self._formats[template] = "string"
        return self._order.content_format or self._formats[template]

    def render(self, template: str | None, conversation: Conversation) -> Render:
        if template is None:
            return Render(error="there is no template for this request")
        if len(template) > MAX_TEMPLATE_CHARACTERS:
            raise Runaway(f"it is longer than {MAX_TEMPLATE_CHARACTERS:,} characters")
        signal.setitimer(signal.ITIMER_PROF, RENDER_CPU_S)
        try:
            text = self._text(template, conversation).encode("utf-8", "replace").decode()
        except MemoryError:
            raise Runaway(f"it used more than {MEMORY_BYTES // GIB} GiB of memory") from None
        except Exception as error:
            line = f" (line {error.lineno})" if isinstance(error, jinja2.TemplateSyntaxError) else ""
            deliberate = type(error) is jinja2.TemplateError
            return Render(error=f"{type(error).__name__}: {str(error)[:300]}{line}", deliberate=deliberate)
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
        if len(text) > MAX_PROMPT_CHARACTERS:
            raise Runaway(f"it made a prompt of {len(text):,} characters")
        ids = self._tokenizer.encode(text, add_special_tokens=False) if self._tokenizer else ()
        return Render(text=text, ids=ids)

    def _text(self, template: str, conversation: Conversation) -> str:
        messages = messages_for(conversation, self.format_of(template), self._order.release)
        options = self._order.variables | {
            "chat_template": template,
            "tools": list(conversation.tools) or None,
            "add_generation_prompt": conversation.generation_prompt,
        }
        if self._tokenizer:
            return str(self._tokenizer.apply_chat_template(messages, tokenize=False, **options))
        return str(chat_template_utils.render_jinja_template([messages], **STAND_IN_TOKENS | options)[0][0])


def _copies(order: Order, tokenizer: Any) -> dict[str, str | dict[str, str]]:
    """Every copy of the template, the one that vLLM prefers first."""
    if order.template is not None or order.folder is None:
        return {"--chat-template": order.template or " "}
    folder = Path(order.folder)
    found: dict[str, Any] = {}
    if any(folder.glob("*processor_config.json")):
        found["chat_template.json"] = _json_template(folder / "chat_template.json")
    in_file = (folder / "chat_template.jinja").exists()
    found["chat_template.jinja" if in_file else "tokenizer_config.json"] = tokenizer.chat_template
    found.setdefault("tokenizer_config.json", _json_template(folder / "tokenizer_config.json"))
    return {origin: template for origin, template in found.items() if template}


def _json_template(path: Path) -> Any:
    template = json.loads(path.read_bytes()).get("chat_template") if path.exists() else None
    return {entry["name"]: entry["template"] for entry in template} if isinstance(template, list) else template


def _pick(copy: str | dict[str, str] | None, *, tools: bool) -> str | None:
    if not isinstance(copy, dict):
        return copy
    return copy["tool_use"] if tools and "tool_use" in copy else copy.get("default")


def _render_all(order: Order, tokenizer: Any) -> Rendering:
    copies = _copies(order, tokenizer)
    origin = next(iter(copies), None)
    if origin is None:
        return Rendering()
    plain = _pick(copies[origin], tools=False)
    # vLLM skips the processor's copy when a request has tools.
    for_tools = _pick(next((c for name, c in copies.items() if name != "chat_template.json"), None), tools=True)
    renderer = Renderer(order, tokenizer)
    renders = {name: renderer.render(for_tools if c.tools else plain, c) for name, c in CONVERSATIONS.items()}
    tools_only = order.folder is None and bool(renders["user"].error) and not renders["tools"].error
    if tools_only:  # A `tool_use` template on its own: judge it on the requests that it would get.
        tools = CONVERSATIONS["tools"].tools
        renders = {
            name: renderer.render(plain, replace(c, tools=c.tools or tools)) for name, c in CONVERSATIONS.items()
        }
    disagreeing: dict[str, str] = {}
    for other in list(copies)[1:]:
        for name in ("user", "system and follow-up", "tool result"):
            conversation = CONVERSATIONS[name]
            theirs = renderer.render(_pick(copies[other], tools=bool(conversation.tools)), conversation)
            if theirs.text != renders[name].text:
                disagreeing.setdefault(other, theirs.text or theirs.error)
    with mock.patch.object(chat_template_utils, "datetime") as clock:
        clock.now.return_value = datetime(2001, 2, 3, 4, 5, 6)
        another_day = {name: renderer.render(plain, CONVERSATIONS[name]) for name in ("user", "system")}
    return Rendering(
        origin=origin,
        template=plain or "",
        tool_template=for_tools or "",
        content_format=renderer.format_of(plain or ""),
        renders=renders,
        disagreeing_copies=disagreeing,
        tools_only=tools_only,
        reads_clock=not tools_only and any(render.text != renders[name].text for name, render in another_day.items()),
    )


def _out_of_time(*_: object) -> None:
    raise Runaway(f"it took more than {RENDER_CPU_S} s of CPU time on one short conversation")


def _limit_resources() -> None:
    wanted = {
        resource.RLIMIT_CORE: 0,
        resource.RLIMIT_CPU: int(time.process_time()) + TOTAL_CPU_S,
        resource.RLIMIT_AS: psutil.Process().memory_info().vms + MEMORY_BYTES,
    }
    for kind, soft in wanted.items():
        hard = resource.getrlimit(kind)[1]
        resource.setrlimit(kind, (soft if hard == resource.RLIM_INFINITY else min(soft, hard), hard))


def fulfil(order: Order, *, limited: bool = False) -> Rendering:
    try:
        tokenizer = load_tokenizer(order) if order.folder else None
    except Exception as error:
        return Rendering(
            tokenizer_error=f"{type(error).__name__}: {' '.join(str(error).split())[:400]}",
            config_at_fault=is_the_configs(error, order),
        )
    signal.signal(signal.SIGPROF, _out_of_time)
    if limited:
        _limit_resources()
    try:
        rendering = _render_all(order, tokenizer)
    except Runaway as reason:
        return Rendering(runaway=str(reason))
    if order.folder is None:
        return rendering
    prompts = [render.text for render in rendering.renders.values()]
    return rendering.model_copy(update={"tokenizer": describe(tokenizer, Path(order.folder), prompts)})


if __name__ == "__main__":
    asked, answer = map(Path, sys.argv[1:])
    result = fulfil(Order.model_validate_json(asked.read_bytes()), limited=True)
    answer.write_text(result.model_dump_json(), encoding="utf-8")
