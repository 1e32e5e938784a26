"""Arguments and options that several commands share."""

from typing import Annotated

import typer

Model = Annotated[str, typer.Argument(help="org/name, org/name@revision, a huggingface.co URL or a folder.")]
SlotName = Annotated[str | None, typer.Option("--slot", help="The slot in the site file whose settings apply.")]
VllmArgs = Annotated[list[str] | None, typer.Option("--vllm-arg", help="A flag for vLLM: --vllm-arg=--dtype=bfloat16.")]
Base = Annotated[bool, typer.Option("--base", help="Judge it as a base model, even if it has a chat template.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object, and nothing else, on standard output.")]
Verbose = Annotated[bool, typer.Option("--verbose", "-v", help="Show the libraries' logs and any traceback.")]
Slot = Annotated[str, typer.Argument(help="A slot's name. With no site file, it is default.")]
RunId = Annotated[str, typer.Argument(help="A run's id, a unique prefix of it, or latest.")]
Here = Annotated[bool, typer.Option("--here", help="In a fleet, run it on this machine and not on a worker.")]
Detach = Annotated[bool, typer.Option("--detach", help="In a fleet, queue it and do not wait.")]
Whole = Annotated[bool, typer.Option("--whole", help="Answer every item, even once the verdict is known.")]
