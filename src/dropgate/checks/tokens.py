"""Do the tokenizer, the template's markers and the stop tokens agree?"""

import re
from collections.abc import Iterator

from dropgate.findings import Finding, block, note, some, warn
from dropgate.template import conversations as c
from dropgate.template.facts import RenderedTemplate, marked

STAND_IN_BOS = "<s>"


def tokenizer_sound(facts: RenderedTemplate) -> Iterator[Finding]:
    if (tokenizer := facts.rendering.tokenizer) is None:
        return
    fix = 'Set "tokenizer_class": "PreTrainedTokenizerFast" in tokenizer_config.json, so that tokenizer.json is obeyed.'
    # Tokenizers may rightly differ over runs of spaces, or lose rare characters. Plain words must survive.
    plain = [f"{text!r} becomes {back!r}" for text, back in tokenizer.round_trips.items() if text.startswith("Hello")]
    plain += [
        splits for text, splits in tokenizer.contradicts_file.items() if text.startswith("Hello") and "Ġ" in splits
    ]
    changed = [f"{text!r} becomes {back!r}" for text, back in tokenizer.round_trips.items()]
    if plain:
        yield block("tokenizer-mangles", "The tokenizer, as transformers loads it, garbles plain text.", fix, plain[0])
    elif changed:
        yield warn("tokenizer-lossy", "Some text does not survive encoding and decoding.", evidence="\n".join(changed))
    elif tokenizer.contradicts_file:
        message = "The tokenizer's class splits some text differently from tokenizer.json."
        yield warn("tokenizer-class-differs", message, fix, next(iter(tokenizer.contradicts_file.values())))
    if tokenizer.truncation:
        message = f"tokenizer.json cuts every text at {tokenizer.truncation:,} tokens for callers that obey it."
        yield warn("tokenizer-truncates", message, 'Set its "truncation" to null.')
    if tokenizer.pad_id is not None and tokenizer.pad_id == tokenizer.eos_id:
        yield note("pad-is-eos", "The pad token is the EOS token. Serving is not affected; fine-tunes may not stop.")


def ids_in_range(facts: RenderedTemplate) -> Iterator[Finding]:
    tokenizer, size = facts.rendering.tokenizer, facts.vocabulary
    if tokenizer is None or size is None:
        return
    used = {number for render in facts.rendering.renders.values() for number in render.ids} | facts.stop_ids
    if past := sorted(number for number in used if number >= size):
        message = f"Prompts or stop tokens use the ids {some(map(str, past))}, and the embedding has {size:,} rows."
        yield block("token-out-of-range", message, "Resize the embedding, or use the tokenizer that belongs to it.")
    elif tokenizer.largest_id >= size:
        message = f"The tokenizer has ids up to {tokenizer.largest_id:,}, and the embedding has {size:,} rows."
        yield warn("tokenizer-larger", message, "Text that holds those tokens will be refused.")


def one_bos(facts: RenderedTemplate) -> Iterator[Finding]:
    tokenizer = facts.rendering.tokenizer
    bos = tokenizer.bos if tokenizer else STAND_IN_BOS
    if not bos:
        return
    for name in ("user", "system", "follow-up"):
        if re.match(rf"(\s*{re.escape(bos)}){{2}}", facts.text(name)):
            yield block(
                "double-bos", f"The prompt opens with {bos} twice.", facts.mend("write it once"), facts.shown(name)
            )
            return
    if tokenizer and tokenizer.adds_bos and facts.text("user").lstrip().startswith(bos):
        yield note(
            "bos-in-both", "The template and the tokenizer both add BOS; encode its prompts with no special tokens."
        )
    elif tokenizer and tokenizer.adds_bos:
        message = f"The tokenizer starts plain text with {bos}, and chat prompts lack it."
        yield warn("missing-bos", message, facts.mend("start with {{ bos_token }}"), facts.shown("user"))


def closes_with_stop(facts: RenderedTemplate, in_history: str | None, at_end: str | None) -> bool | None:
    """Whether a stop token ends the turn. None when no control token follows it at all.

    Either one stands between it and the next turn, or a last turn has a closing token of its own, as in harmony.
    An EOS that is merely appended after the usual closing token does not count: the model never writes it.
    """
    history, final = facts.controls_in(in_history or ""), facts.controls_in(at_end or "")
    stops = [facts.control_tokens[token] in facts.stop_ids for token in (*history, *final[:1])]
    return any(stops) if stops else None


def turn_stops(facts: RenderedTemplate) -> Iterator[Finding]:
    gap = facts.between("follow-up", c.ANSWER, c.FOLLOW_UP)
    if facts.rendering.tokenizer is None or gap is None:
        return
    closes = closes_with_stop(facts, gap, facts.between("answered", c.ANSWER))
    evidence = facts.shown("follow-up", c.ANSWER)
    pieces = facts.rendering.tokenizer.marker_pieces
    first = min((marker for marker in pieces if marker in gap), key=gap.find, default=None)
    if not closes and first and pieces[first] > 1 and gap.lstrip().startswith(first):
        message = f"Turns end in {first}, which is not in the vocabulary: it becomes {pieces[first]} ordinary tokens."
        yield block("marker-not-a-token", message, facts.mend("use this model's own end-of-turn token"), evidence)
    elif closes is False:
        token = facts.controls_in(gap + (facts.between("answered", c.ANSWER) or ""))[0]
        message = f"Turns end in {token}, which is not a stop token, so replies would run on."
        yield block("turn-end-not-stop", message, add_stop(facts, token), evidence)
    elif closes is None:
        yield warn("no-turn-end", "No control token ends the assistant's turn.", "The live probe will tell.", evidence)


def add_stop(facts: RenderedTemplate, token: str) -> str:
    ids = sorted({*facts.stop_ids, facts.control_tokens[token]})
    return f'Set "eos_token_id": {ids} in generation_config.json.'


def markers_are_tokens(facts: RenderedTemplate) -> Iterator[Finding]:
    if (tokenizer := facts.rendering.tokenizer) is None:
        return
    names = ("follow-up", "system", "user", *(("tool result",) if facts.needs_tools else ()))
    prompt = "\n".join(map(facts.text, names))
    split = [marker for marker, pieces in tokenizer.marker_pieces.items() if pieces > 1 and marker in prompt]
    for marker in split:
        if meant := next((token for token in facts.control_tokens if _near_miss(marker, token)), None):
            message = f"The template writes {marker}, which is not in the vocabulary; {meant} is."
            yield block(
                "marker-not-a-token", message, facts.mend(f"write {meant}"), marked(prompt, prompt.find(marker))
            )
            return
    if split:
        yield warn(
            "plain-text-markers",
            f"These markers are ordinary text to the tokenizer: {some(split)}.",
            "Some formats mean that.",
        )


def _near_miss(marker: str, token: str) -> bool:
    """The same but for case, kinds of bar and separator, or one slip in a name of four letters or more."""

    def bare(text: str) -> str:
        return re.sub(r"[|\uff5c_\u2581 <>\[\]-]", "", text).lower()

    ours, theirs = bare(marker), bare(token)
    if marker[0] != token[0] or ("/" in ours) != ("/" in theirs) or abs(len(ours) - len(theirs)) > 1:
        return False
    if ours == theirs:
        return True
    # <tool_call> and <tool_calls> are different words, not a slip.
    if min(len(ours), len(theirs)) < 4 or ours.rstrip("s") == theirs.rstrip("s"):
        return False

    def with_one_out(text: str) -> set[str]:
        return {text, *(text[:index] + text[index + 1 :] for index in range(len(text)))}

    return not with_one_out(ours).isdisjoint(with_one_out(theirs))
