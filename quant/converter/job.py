"""What dropgate asks of the converter, and the things that several steps need."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import torch
import transformers
import yaml
from llmcompressor.recipe import Recipe
from llmcompressor.utils import load_context

from converter.source import Source

T = TypeVar("T")
DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


@dataclass
class Job:
    steps: list[str]
    folder: str
    scratch: str
    output: str
    architecture: str
    trust_remote_code: bool
    reading: dict[str, Any]
    """How the source's tensors are to be read: the arguments of `Source`."""
    recipe: dict[str, Any]
    ignore: list[str]
    fused: list[list[str]]
    """The modules to quantise. Those in one list share their global scale."""
    groups: dict[str, int]
    """For each of them, which of the recipe's schemes it takes."""
    conversations: list[list[dict[str, str]]]
    max_tokens: int
    chat: bool
    chat_template: str | None
    inputs_file: str
    sensitivity_file: str
    options: dict[str, Any]
    only_quantises: bool
    """The recipe changes nothing but the layers that it quantises."""
    device_map: str = "auto_offload"

    @cached_property
    def source(self) -> Source:
        return Source(Path(self.folder), **self.reading)

    @cached_property
    def schemes(self) -> list[Any]:
        """As llm-compressor reads the recipe."""
        modifiers = Recipe.create_instance(yaml.safe_dump(self.recipe, sort_keys=False)).modifiers
        configs = [modifier.resolved_config for modifier in modifiers if hasattr(modifier, "resolved_config")]
        return [scheme for config in configs for scheme in config.config_groups.values()]

    @cached_property
    def tokenizer(self) -> Any:
        return transformers.AutoTokenizer.from_pretrained(self.folder, trust_remote_code=self.trust_remote_code)

    @cached_property
    def samples(self) -> list[list[int]]:
        """As the engine would see them. A template writes its own BOS, so its text gets no special tokens."""
        samples = []
        for messages in self.conversations:
            if self.chat:
                text = self.tokenizer.apply_chat_template(messages, tokenize=False, chat_template=self.chat_template)
            else:
                text = "\n\n".join(message["content"] for message in messages)
            samples.append(self.tokenizer.encode(text, add_special_tokens=not self.chat)[: self.max_tokens])
        return samples

    @cached_property
    def model(self) -> Any:
        """In the checkpoint's own class, with a layer for each expert. It stays in host memory, or on disk past that,
        and goes to the card a piece at a time."""
        folder = Path(self.folder)
        if self.source.scales:  # llm-compressor loads no FP8.
            folder = Path(self.scratch, "widened")
            self.source.save_widened(folder)
        model_class = getattr(transformers, self.architecture, transformers.AutoModelForCausalLM)
        with load_context(model_class, load_mtp=False):
            return model_class.from_pretrained(
                folder,
                dtype="auto",
                use_safetensors=True,
                device_map=self.device_map,
                offload_folder=Path(self.scratch, "offload"),
                trust_remote_code=self.trust_remote_code,
            )


def told(phase: str, things: Sequence[T]) -> Iterator[T]:
    """Iterates, with the lines from which dropgate shows progress."""
    for done, thing in enumerate(things):
        print(f"[dropgate] {phase} {done}/{len(things)}", flush=True)
        yield thing
