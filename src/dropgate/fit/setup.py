"""A model, a GPU, a release and flags, with every default resolved as vLLM would."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from dropgate.checkpoint.config import Json, ModelConfig, main_config, reading_config
from dropgate.checkpoint.headers import Tensor
from dropgate.checkpoint.metadata import Checkpoint
from dropgate.config.catalogue import GpuSpec
from dropgate.config.flags import COUNTS, PLACEMENT, Flags
from dropgate.config.schemes import NVFP4, TARGET_FORMATS, Format
from dropgate.errors import InputError
from dropgate.fit import precision
from dropgate.fit.architecture import Architecture, describe
from dropgate.fit.inventory import Lot, take_inventory
from dropgate.fit.layers import Experts, Recurrent
from dropgate.fit.measured import Measured
from dropgate.fit.precision import Precision
from dropgate.fit.releases import Release
from dropgate.fit.tensors import rotary_elements, tensors_from_config, vision_widths

WIDTHS = {"float32": 4, "float": 4, "bfloat16": 2, "float16": 2, "half": 2, "auto": 2}
"""`auto` serves a float32 checkpoint in 16 bits."""
MODELLED_FLAGS = {
    *COUNTS,
    *PLACEMENT,
    *("--dtype", "--quantization", "--kv-cache-dtype", "--hf-overrides", "--enable-prefix-caching"),
    *("--mamba-ssm-cache-dtype", "--language-model-only", "--disable-hybrid-kv-cache-manager", "--async-scheduling"),
}
UNMODELLED_FLAGS = (
    "--speculative-config",
    "--enable-lora",
    "--decode-context-parallel-size",
    "--kv-transfer-config",
    "--spec-model",
    "--spec-method",
    "--num-gpu-blocks-override",
)
"""These take memory that the plan does not know of."""


@dataclass(frozen=True)
class Model:
    architecture: Architecture
    lots: tuple[Lot, ...]
    stored: Precision | None
    from_headers: bool
    rotary_elements: int
    vision_widths: tuple[int, int]
    unconverted: tuple[str, ...] = ()
    """Modules that `Setup.convert` leaves alone."""
    companion_bytes: int = 0
    """Of a draft model and adapters."""
    sized: bool = True
    """False for `typical`."""

    def beside(self, companions: Iterable[Checkpoint]) -> "Model":
        return replace(self, companion_bytes=sum(t.size_bytes for each in companions for t in each.tensors.values()))

    def converted(self, planned: Checkpoint) -> "Model":
        """As it will be after a conversion that is planned to give this checkpoint."""
        block = planned.config["quantization_config"]
        if not (self.sized and planned.tensors):
            return replace(self, unconverted=tuple(block["ignore"]))
        return replace(self, lots=take_inventory(self.architecture, planned.tensors), stored=precision.stored(block))

    @classmethod
    def typical(cls) -> "Model":
        """For one whose sizes cannot be read. It serves to estimate vLLM's own work beside measured figures."""
        sizes = {"hidden_size": 5120, "num_hidden_layers": 64, "num_attention_heads": 64, "num_key_value_heads": 8}
        config = sizes | {"vocab_size": 200_000, "max_position_embeddings": 2**17}
        return replace(cls.read({"config.json": config}, {}, Flags()), sized=False)

    @classmethod
    def read(cls, documents: Mapping[str, Json], tensors: Mapping[str, Tensor], flags: Flags) -> "Model":
        with reading_config():
            config = ModelConfig(main_config(documents), flags.mapping("--hf-overrides"))
            architecture = describe(config)
            lots = take_inventory(architecture, tensors or tensors_from_config(architecture))
            stored = precision.stored(config.quantization or documents.get("hf_quant_config.json", {}))
            return cls(architecture, lots, stored, bool(tensors), rotary_elements(architecture), vision_widths(config))


@dataclass(frozen=True)
class Setup:
    model: Model
    gpu: str
    spec: GpuSpec
    release: Release
    flags: Flags
    nvlink: bool | None = None
    """None: as far as this kind of GPU allows."""
    convert: str | None = None
    measured: Measured | None = None
    """It holds for this model, GPU, layout and precision. Nothing else may change under it."""
    weights_scale: float = 1
    """The measured weights over the estimated, for layouts and precisions that were not measured."""

    def with_flags(self, **values: object) -> "Setup":
        return replace(self, flags=self.flags | Flags.of(**values))

    @property
    def architecture(self) -> Architecture:
        return self.model.architecture

    @cached_property
    def tensor_parallel(self) -> int:
        return self.flags.count("--tensor-parallel-size") or 1

    @cached_property
    def pipeline_parallel(self) -> int:
        return self.flags.count("--pipeline-parallel-size") or 1

    @cached_property
    def data_parallel(self) -> int:
        return self.flags.count("--data-parallel-size") or 1

    @property
    def cards(self) -> int:
        return self.tensor_parallel * self.pipeline_parallel * self.data_parallel

    @property
    def linked(self) -> bool:
        return self.tensor_parallel <= self.spec.nvlink_cards if self.nvlink is None else self.nvlink

    @property
    def length(self) -> int:
        return self.flags.count("--max-model-len") or (
            self.measured.length if self.measured else self.architecture.default_length
        )

    @property
    def max_length(self) -> int:
        return self.measured.max_length if self.measured else self.architecture.max_length

    @property
    def utilization(self) -> float:
        return float(self.flags.text("--gpu-memory-utilization") or self.release.default_utilization)

    @cached_property
    def width(self) -> int:
        """Bytes of an unquantised number."""
        dtype = self.flags.text("--dtype") or "auto"
        if dtype not in WIDTHS:
            raise InputError(f"--dtype {dtype} is not one of: {', '.join(WIDTHS)}.")
        return WIDTHS[dtype]

    @property
    def cache_width(self) -> float:
        dtype = self.flags.text("--kv-cache-dtype") or "auto"
        if dtype == "auto":
            return 1 if self.model.stored and self.model.stored.fp8_cache else self.width
        if dtype.startswith(("fp8", "int8")):
            return 1
        if dtype == NVFP4.name and NVFP4.bits:
            return NVFP4.bits / 8
        if dtype in WIDTHS or "quant_" in dtype:  # The rarer packed types count as unpacked, which is safe.
            return WIDTHS.get(dtype, self.width)
        raise InputError(f"--kv-cache-dtype {dtype} is not known.", "Use auto, fp8, fp8_e4m3, fp8_e5m2 or nvfp4.")

    @cached_property
    def precision(self) -> Precision | None:
        asked = self.convert or self.flags.text("--quantization")
        return self.model.stored or (
            precision.on_load(asked, self.model.unconverted) if asked in TARGET_FORMATS else None
        )

    @property
    def weight_format(self) -> Format | None:
        return self.precision.format if self.precision else None

    @property
    def _large(self) -> bool:
        return self.spec.memory_gib >= 70 and "a100" not in self.gpu

    @property
    def batch_tokens(self) -> int:
        doubled = self.spec.memory_gib >= 160 and self.release.doubles_batch_on_large_gpus
        default = 2048 if self.spec.is_cpu or not self._large else 16384 if doubled else 8192
        return self.flags.count("--max-num-batched-tokens") or (
            self.measured.batch_tokens if self.measured else default
        )

    @property
    def sequences(self) -> int:
        default = 128 if self.spec.is_cpu else 1024 if self._large else 256
        return self.flags.count("--max-num-seqs") or (self.measured.sequences if self.measured else default)

    @property
    def block_a_sequence(self) -> bool:
        """Capturing CUDA graphs takes a block of recurrent state for each sequence."""
        if self.measured:
            return self.measured.block_a_sequence
        return bool(self.architecture.parts(Recurrent)) and not self.spec.is_cpu and "--enforce-eager" not in self.flags

    @cached_property
    def new_runner(self) -> bool:
        experts, recurrent = bool(self.architecture.parts(Experts)), bool(self.architecture.parts(Recurrent))
        return self.release.uses_new_runner(self.architecture.config.family, experts=experts, recurrent=recurrent)

    @property
    def sees_images(self) -> bool:
        return self.architecture.config.vision is not None and "--language-model-only" not in self.flags

    def stages(self) -> list[range]:
        """The layers of each pipeline stage. Those left over go to the middle, backwards from the last but one."""
        layers, stages = len(self.architecture.layers), self.pipeline_parallel
        sizes = [layers // stages + (stages - 1 - layers % stages <= i < stages - 1) for i in range(stages)]
        return [range(sum(sizes[:i]), sum(sizes[: i + 1])) for i in range(stages)]
