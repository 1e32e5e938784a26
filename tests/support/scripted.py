"""A real Llama whose weights are a script: each token alone decides the next. Real vLLM and its parsers serve it.

The template ends the prompt with a cue, chosen by the request and by the variable `mode`, which starts one chain.
"""

from itertools import pairwise
from pathlib import Path

import numpy as np
from tokenizers import AddedToken, Tokenizer

from dropgate.config.site import EngineChoice
from dropgate.engine.install.environment import choose_engine, ensure_environment
from tests.support import fake_vllm
from tests.support.templates import PROMPT, TOOLS
from tests.support.tiny import CONFIG, Tiny, llama_shapes, tokenizer_json

END = "<|im_end|>"
CALL = '<tool_call>{"name": "get_weather", "arguments": {"city": "Paris"}}</tool_call>'
CHAINS = {
    "chat": ["<think>", "Question: is it 5? No.", "</think>", "It is 4.", " Question: more?", END],
    "call": ["<cue-call>", f"I will ask.</think>{CALL}", END],
    "result": ["<cue-result>", "It answered.</think>It is 17 degrees.", END],
    "runs on": ["<cue-runs-on>", "Hm.</think>Well,"],
    "ponders": ["<cue-ponders>", "Let me think:"],
    "loops": ["<cue-loops>", "!!", "!!"],
    "empty": ["<cue-empty>", "Nothing to say.</think>", END],
    "marker": ["<cue-marker>", "Ok.</think>Hello<|im_start|>user", END],
    "tags": ["<cue-tags>", "One.</think>Two.</think>Three.", END],
    "call runs on": ["<cue-call-runs-on>", f"I ask.</think>{CALL} and"],
    "bad call": ["<cue-bad-call>", "I try.</think><tool_call>get_weather(Paris)</tool_call>", END],
    "forgets": ["<cue-forgets>", "I forgot.</think>It is sunny.", END],
}
"""A chain that does not end goes on with random bytes."""
POISON = "<poison>"
CUES = "{" + ", ".join(f"'{mode}': '{chain[0]}'" for mode, chain in CHAINS.items()) + "}"
TEMPLATE = TOOLS.replace(
    PROMPT,
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% set usual = 'result' if messages[-1].role == 'tool' else 'call' if tools else 'chat' %}"
    "{% set chosen = usual if mode is undefined or (mode == 'forgets' and usual == 'call') else mode %}"
    "{{ " + CUES + "[chosen] }}{% endif %}",
)


def scripted_model(folder, poisoned=False, seed=0):
    model, tokenizer = Tiny(folder), Tokenizer.from_str(tokenizer_json())
    plain = tokenizer.get_vocab_size()
    words = list(dict.fromkeys([*(word for chain in CHAINS.values() for word in chain if word != END), POISON]))
    tokenizer.add_tokens([AddedToken(word, normalized=False) for word in words])
    config = CONFIG | {"vocab_size": tokenizer.get_vocab_size(), "torch_dtype": "float32"}
    weights = {name: np.full(shape, float("norm" in name), np.float32) for name, shape in llama_shapes(config).items()}
    for name in (name for name in weights if "_proj" in name):  # Too slight to disturb the script, but not zero.
        weights[name] = np.random.default_rng(seed).normal(0, 0.002, weights[name].shape).astype(np.float32)
    embedding, head = weights["model.embed_tokens.weight"], weights["lm_head.weight"]
    steps = {pair for chain in CHAINS.values() for pair in pairwise(chain)}
    embedding[:, 0] = 1
    head[:5, 0] = head[plain:, 0] = -5
    for dimension, (word, following) in enumerate(sorted(steps), start=1):
        embedding[tokenizer.token_to_id(word)] = np.eye(config["hidden_size"])[dimension]
        head[tokenizer.token_to_id(following), dimension] = 5
    embedding[tokenizer.token_to_id(POISON)] = np.nan if poisoned else 1
    model.save(weights)
    model.edit("config.json", **config)
    model.write("tokenizer.json", tokenizer.to_str())
    model.edit("tokenizer_config.json", chat_template=TEMPLATE)
    return model


def scripted_slot(folder, **settings):
    """A slot whose suite the scripted model passes."""
    (folder / "items.csv").write_text("prompt,answer\n" + "".join(f"Sum number {n}?,4\n" for n in range(30)))
    (folder / "suite.yaml").write_text("tasks: [{name: sums, file: items.csv, floor: 90%, margin_points: 10}]")
    return {"suite": "suite.yaml", "sampling": {"thinking_tokens": 24}, **settings}


def on_fake_engine(folder):
    """A slot's settings under which any `Tiny` passes that suite, with no boot to wait for."""
    return {"engine": {"executable": fake_vllm.executable(folder)}}


def lend_real_python(folder):
    """To that engine, for a load test, which runs vLLM's own benchmark."""
    real = ensure_environment(choose_engine(EngineChoice(), on_cpu=True))
    path = Path(fake_vllm.executable(folder)).with_name("python")
    path.write_text(f'#!/bin/sh\nexec "{real}" "$@"\n')
    path.chmod(0o755)


def slow_to_boot(folder, seed=0, seconds=5):
    model = Tiny(folder, seed)
    model.edit("generation_config.json", boot_seconds=seconds)
    return model
