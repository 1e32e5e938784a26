"""What changed between vLLM's releases, as far as memory goes. Read from each release's source."""

from dataclasses import dataclass

CALIBRATED = ((0, 10), (0, 28))
"""The releases that the logs behind the constants in `overhead.py` come from."""
SOURCE_READ_TO = (0, 35)


@dataclass(frozen=True)
class Release:
    number: tuple[int, ...]

    @property
    def default_utilization(self) -> float:
        return 0.92 if self.number >= (0, 20) else 0.9

    @property
    def fills_the_gpu(self) -> bool:
        """With no utilisation given, it grows the KV cache into all that it measures as free. 0.32 does not."""
        return self.number >= (0, 35)

    @property
    def sorts_logits(self) -> bool:
        """Top-k and top-p sorted the whole vocabulary, with 64-bit indices."""
        return self.number < (0, 17)

    @property
    def keeps_expert_workspace(self) -> bool:
        return self.number >= (0, 13)

    @property
    def nemotron_state_is_float32(self) -> bool:
        return self.number >= (0, 13)

    @property
    def reports_capacity(self) -> bool:
        """The logged tokens are concurrency times length. Before, they were one group's share of the blocks."""
        return self.number >= (0, 21)

    @property
    def counts_queued_batches(self) -> bool:
        return self.number >= (0, 26)

    @property
    def caches_hybrid_prefixes(self) -> bool:
        return self.number >= (0, 28)

    @property
    def block_tokens(self) -> int:
        return 64 if self.number >= (0, 35) else 16

    @property
    def checkpoints_delta_prefill(self) -> bool:
        """As Mamba 2, for gated delta-net."""
        return self.number >= (0, 35)

    @property
    def hopper_mxfp4_is_tritons(self) -> bool:
        return self.number >= (0, 35)

    @property
    def checkpoints_mamba_prefill(self) -> bool:
        """With prefix caching, Mamba 2 takes a third page a request."""
        return self.number >= (0, 29)

    @property
    def doubles_batch_on_large_gpus(self) -> bool:
        return self.number >= (0, 28)

    @property
    def group_slack(self) -> float:
        """Kinds of layer whose counts are within this ratio are padded to one group each."""
        return 1.5 if self.number >= (0, 18) else 1.25 if self.number >= (0, 12) else 1.0

    def uses_new_runner(self, family: str, *, experts: bool, recurrent: bool) -> bool:
        if self.number >= (0, 29):
            return True
        if self.number >= (0, 24) and family in ("llama", "mistral", "qwen3", "deepseek_v2", "qwen2_moe", "granitemoe"):
            return True
        return (self.number >= (0, 22) and family == "qwen3") or (self.number >= (0, 25) and not (experts or recurrent))

    def counts_graphs(self, *, new_runner: bool) -> bool:
        return self.number >= ((0, 29) if new_runner else (0, 21))

    def profiles_greedily(self, *, new_runner: bool) -> bool:
        """The new runner left top-k and top-p out of its profile, up to 0.32 at least; 0.35 has them."""
        return new_runner and self.number < (0, 33)
