"""`dropgate evaluate`."""

import os
from typing import Annotated

import typer

from dropgate.cli.options import AsJson, Verbose
from dropgate.cli.terminal import command
from dropgate.cli.views import outcome_view
from dropgate.errors import InputError


def evaluate(
    url: Annotated[str, typer.Option(help="An OpenAI-compatible server, ending in /v1.")],
    model: Annotated[str, typer.Option(help="The name that the server knows it by.")],
    suite: Annotated[str | None, typer.Option(help="A suite's name or file. By default the slot's.")] = None,
    slot: Annotated[str | None, typer.Option(help="The slot whose suite, needs and sampling apply.")] = None,
    base: Annotated[bool, typer.Option("--base", help="Prompt it with plain text, at /v1/completions.")] = False,
    thinking_tokens: Annotated[
        int | None, typer.Option(min=0, help="Extra tokens for a reasoning model's thinking.")
    ] = None,
    concurrency: Annotated[int, typer.Option(min=1, max=512, help="The most requests in flight.")] = 16,
    body: Annotated[str | None, typer.Option(help="JSON to add to each request. A null leaves that field out.")] = None,
    reuse: Annotated[bool, typer.Option("--reuse", help="Reuse cached replies, and request only the rest.")] = False,
    key_variable: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The environment variable that contains the server's API key."),
    ] = None,
    timeout: Annotated[
        str | None, typer.Option(help="How long to wait for one reply, such as 10m. By default sized to each request.")
    ] = None,
    as_json: AsJson = False,
    verbose: Verbose = False,
) -> None:
    """Score a server that is already running, and record the run for `compare`. It never promotes."""
    with command(as_json=as_json, verbose=verbose) as terminal:
        from dropgate.config.site import load_site
        from dropgate.config.units import seconds_of
        from dropgate.engine.client.remote import body_from, checked_url, checked_variable

        try:
            url = checked_url(url)
        except ValueError as error:
            raise InputError(f"--url: {error}.") from None
        try:
            if key_variable is not None and not os.environ.get(checked_variable(key_variable), "").strip():
                raise ValueError(f"{key_variable} is not set")
        except ValueError as error:
            raise InputError(f"--key-variable: {error}.") from None
        if not model.strip():
            raise InputError("--model is empty.", f"{url}/models lists the names.")
        site, fields, timeout_s = load_site(), body_from(body), seconds_of("--timeout", timeout)
        terminal.stage_began("loading the suite")
        from dropgate.pipeline.remote import Order, score_server

        order = Order(
            url, model, fields, suite, slot, base, thinking_tokens, concurrency, reuse, key_variable, timeout_s
        )
        outcome = score_server(order, site)
        terminal.answer(outcome.model_dump(mode="json"), *outcome_view(outcome), code=outcome.verdict.exit_code)
