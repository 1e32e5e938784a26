"""Why vLLM stops, by the messages that it and its libraries raise. The first rule that matches counts.

The order matters: the host comes first, since a broken one can raise anything, and the model last, since only that
is a `fail`. A rule for the model quotes a place that nothing but the checkpoint reaches.
"""

import re
from typing import Literal, NamedTuple

Fault = Literal["model", "card", "host", "flags", "unknown"]
Topic = Literal["", "usage", "memory", "port", "layout", "structure"]
"""`structure` is what a dry boot sees too: the config, the architecture, and the tensors' names and shapes."""
OUT_OF_MEMORY = re.compile(
    r"KV cache is needed|available KV cache|stored in KV cache|memory for the cache blocks|out of memory"
    r"|OutOfMemoryError|CUBLAS_STATUS_ALLOC_FAILED|cudaErrorMemoryAllocation"
)


class Rule(NamedTuple):
    fault: Fault
    pattern: str
    fix: str
    topic: Topic = ""


ANOTHER_GPU = "Use a GPU that has this kernel, or a newer vLLM; `dropgate check MODEL --gpu ID` asks about any GPU."
AGAIN = "Export or upload the checkpoint again; if it is new, a newer vLLM may load it."

HOST = (
    Rule("host", r"Address already in use|EADDRINUSE", "Free the port, or use another.", "port"),
    Rule(
        "host",
        r"Free memory on device|Available memory on node|Externally held weights|[Ee]rror in memory profiling"
        r"|busy or unavailable",
        "Stop whatever else is using the GPU.",
    ),
    Rule(
        "host",
        r"/dev/shm|Bus error|shared memory segment|[Ss]hm_open|Insufficient space in",
        "Give the container more shared memory: --ipc=host, or --shm-size.",
    ),
    Rule(
        "host",
        r"No space left|Disk quota|Permission ?([Dd]enied|Error)|Read-only file system|Input/output error|Stale file"
        r"|Too many open files|Cannot allocate memory|can't (allocate memory|start new thread)|std::bad_alloc"
        r"|\bMemoryError|unable to mmap|Resource temporarily unavailable|^Killed\b|OOMKilled",
        "Check this host's disks, memory, limits and permissions.",
    ),
    Rule(
        "host",
        r"driver (on your system|version|library)|NVIDIA driver|CUDA driver|unsupported toolchain|PTX (JIT|version)"
        r"|[Uu]nsupported \.version|No CUDA (GPUs|runtime)|no CUDA-capable|Failed to infer device|Device string must"
        r"|cudaGetDeviceCount|NVML_?Error|NVML_SUCCESS|system not yet initialized|forward compatibility|ECC error"
        r"|uncorrectable|CUDA unknown error|re-initialize CUDA|cuInit|display driver|CUDNN_STATUS_NOT_INITIALIZED",
        "Check the driver with nvidia-smi: it must be loaded, healthy, and as new as the engine's CUDA.",
    ),
    Rule(
        "host",
        r"nvcc|[Nn]inja|cuda_home|CUDA_HOME|C(\+\+)? compiler|CppCompileError|Python\.h|/(gcc|cc|g\+\+|c\+\+)'"
        r"|'(gcc|cc|g\+\+)'|FlashInfer requires GPUs with|No supported CUDA architectures|ld: cannot find|NVRTC|nvrtc"
        r"|fatal error: \S+: No such file|cannot find -l|requires CUDA >=",
        "Install g++, Python's headers and a CUDA toolkit that knows this GPU; `dropgate doctor` tries them.",
    ),
    Rule(
        "host",
        r"torch_compile_cache|Expected tensors only|UnpicklingError|[Cc]ompil\w+ cache|torchinductor_|\.triton/cache",
        "Delete vLLM's compile cache, and start it again.",
    ),
    Rule(
        "host",
        r"NCCL|nccl\w+Error|Dist(Backend|Network|Store)Error|[Gg]loo|client socket has timed out|ZMQError|peer access"
        r"|custom_all_reduce|[Pp]lacement group|Timed out waiting for engine",
        "Check the links between the GPUs and the network interface; NCCL_DEBUG=INFO says more.",
    ),
    Rule(
        "host",
        r"error downloading|HarmonyError|Connect(ion)?(Error|Timeout| refused| reset)|Max retries exceeded|SSLError"
        r"|ProxyError|[Nn]ame resolution|couldn't connect|Network is unreachable|ReadTimeout|HfHubHTTPError"
        r"|GatedRepo|gated repo|LocalEntryNotFound|[Oo]ffline mode|\b4(01|03|29) Client Error|[Ff]ailed to download",
        "Give the host its network and token, or fetch that file beforehand.",
    ),
    Rule(
        "host",
        r"\bImportError|ModuleNotFoundError|No module named|undefined symbol|cannot open shared object|GLIBC"
        r"|Illegal instruction|_OpNamespace|operator \S+ does not exist|already used by a Transformers config"
        r"|does not match \S+ version|binary incompatibility|Please install|PackageNotFoundError"
        r"|failed to be inspected|AttributeError: (module '[\w.]+'|\w+Tokenizer\w*) has no attribute",
        "Build the engine's environment again: its packages do not belong together.",
    ),
)

NO_KERNEL = Rule(
    "card",
    r"no kernel image|invalid device function|out of resource|OutOfResources|support current device"
    r"|No valid (attention|MLA prefill) backend|MoE backends? (supports the deployment|available)"
    r"|Failed to find a kernel|No compiled \w+|not supported on \.target|requires \.target",
    ANOTHER_GPU,
)
"""These quote all the settings, so they come before the rules that look for a setting's name."""

FLAGS = (
    Rule(
        "flags",
        r"error: (unrecognized arguments|argument |ambiguous option|the following arguments|Invalid )"
        r"|invalid (tool call|reasoning) parser|requires --tool-call-parser|[Rr]easoning parser '.*' not found"
        r"|[Tt]ool parser '.*' not found|World size .* larger than",
        "Correct that flag; `vllm serve --help=all` lists those of this release.",
        "usage",
    ),
    Rule("flags", r"exceeds available Mamba cache", "Lower --max-num-seqs to the number of blocks.", "memory"),
    Rule(
        "flags",
        OUT_OF_MEMORY.pattern,
        "Lower --max-model-len or --max-num-seqs, quantise, or use more GPUs; `dropgate fit` says which will do.",
        "memory",
    ),
    Rule(
        "flags",
        r"User-specified max_model_len|VLLM_ALLOW_LONG_MAX_MODEL_LEN|max_num_batched_tokens|max_tokens_per_mm_item",
        "Correct --max-model-len or --max-num-batched-tokens.",
    ),
    Rule(
        "flags",
        r"divisible by|not a multiple of tp|% \w*\.?(tp|ep|world)_size|[Tt]ensor[ _]parallel|[Pp]ipeline parallelism"
        r"|[Ee]xpert parallel|context[ -]parallel|not aligned with the quantized|required GPUs exceeds|TP shard"
        r"|invalid device ordinal|local rank.* out of bounds|per[ _]partition",
        "Split it over another number of GPUs, or use --pipeline-parallel-size or --enable-expert-parallel.",
        "layout",
    ),
    Rule(
        "flags",
        r"Selected backend|was requested but|Forced \w+ kernel|explicitly requested|moe_backend="
        r"|--(linear|moe)-backend",
        "Leave the choice of backend to vLLM.",
    ),
    Rule(
        "flags",
        r"kv[-_]cache(_dtype)? (is )?not supported|does not support fp8 kv|[Uu]nsupported (kv cache|data type of kv)",
        "Use another --kv-cache-dtype.",
    ),
    Rule(
        "flags",
        r"does not match the quantization|Cannot find the config file for|no longer supports online"
        r"|Invalid quantization method",
        "Leave out --quantization, or correct it: vLLM reads a checkpoint's own format from its config.",
    ),
    Rule(
        "flags",
        r"does not support float16|is not supported for quantization method|[Uu]nknown dtype",
        "Use another --dtype.",
    ),
    Rule(
        "flags",
        r"trust[_-]remote[_-]code|contains custom code",
        "Read the repo's code, then list it under allow.remote_code in the site file.",
    ),
    Rule(
        "flags",
        r"[Ss]peculat|[Dd]raft|Eagle|EAGLE|MTP|Medusa|LoRA|lora_(rank|modules)",
        "Correct or remove the draft model or the adapter; the model itself may be sound.",
    ),
    Rule(
        "flags",
        r"chat template .* (doesn't exist|appears path-like)|Repo id must|HFValidationError|RepositoryNotFound"
        r"|Invalid repository ID|is not a (local folder|valid model identifier)|RevisionNotFound",
        "Correct that path or name.",
    ),
    Rule(
        "flags",
        r"does not support `?--|`?--[a-z][a-z-]+`? (is not supported|requires|is only|cannot|must)|only supported for"
        r" multimodal|[Pp]refix caching|[Cc]hunked (prefill|MM input)|[Bb]lock[ _]size|CUDAGraphMode|[Aa]sync sched"
        r"|[Ss]leep mode|offload|tokenizer[_-]mode|[Ll]oad[ _-]format|VLLM_[A-Z0-9_]+=|for \w+(?<!Model)Config\b"
        r".*(Input should|Unexpected keyword)|[Pp]arser could not locate",
        "Remove or correct that setting: this model or release does not take it.",
    ),
)

GPU = (
    Rule(
        "card",
        r"is not compatible with the current PyTorch"
        r"|too many resources requested|[Uu]nsupported (GPU )?arch(itecture)?\b(?!s)|in this architecture"
        r"|not supported (on|for) (SM|sm|the current GPU|this (device|GPU|platform))"
        r"|compute capabilit|(Minimum|Min|Required|Current|device) capabilit|\b(SM|sm)_? ?\d{2,3}[af]?\b"
        r"|only (supported |supports |available )?(on |for )?(Hopper|Blackwell|Ampere)|requires? (Hopper|Blackwell)"
        r"|Sinks are only supported|current platform|torch::kInt8"
        r"|[Cc]utlass.*Error Internal|Error Internal|Failed to (initialize|run) (cutlass|GEMM)|TMA descriptor",
        ANOTHER_GPU,
    ),
)

MODEL = (
    Rule(
        "model",
        r"SafetensorError|deserializing header|Weight files referenced in index|Cannot find any model weights"
        r"|No supported config format|Could not detect config format|is not a valid JSON file",
        "Check that the copy is whole; if it is, the upload is damaged or is no full model.",
    ),
    Rule(
        "model",
        r"Model architectures? .*(not supported|was supported in vLLM until)|No model architectures are specified"
        r"|does not recognize this architecture|Unrecognized model in|has no vLLM implementation"
        r"|Transformers implementation of .* is not compatible|Cannot find model module|GGUF model with architecture",
        "Use a vLLM that has this architecture, or correct the config's architectures and model_type.",
        "structure",
    ),
    Rule(
        "model",
        r"no module or parameter named|weights were not initialized from|Tried to load weights of size"
        r"|Attempted to load (nested )?weight|KeyError: ['\"][\w.]+\.(\w*(weight|bias|scale|zero)\w*|g_idx)['\"]"
        r"|was never loaded|has incomplete ModelOpt calibration|Unexpected (weight|key)s?\b",
        AGAIN,
        "structure",
    ),
    Rule(
        "model",
        r"Unknown quantization method|No compressed-tensors compatible scheme|Unable to find matching target"
        r"|different quantization scheme|some but not all shards|All shards must use|Sparsity support has been removed"
        r"|Unsupported (ModelOpt|activation scheme|quantization config)|ModelOpt currently only supports"
        r"|quantization requires the following fields|Missing 'quant_algo'|for Quantization(Args|Config|Scheme)"
        r"|is not a valid (Quantization(Strategy|Type|Status)|ActivationOrdering|DynamicType|CompressionFormat)"
        r"|in the model's quantization config|only \S+ weight quantization is supported",
        "Quantise it again with a tool and a scheme that this vLLM reads.",
        "structure",
    ),
    Rule(
        "model",
        r"Unknown RoPE scaling type|conflicts between 'rope_type|rope_(scaling|parameters) should have a 'rope_type'"
        r"|Missing required keys in `rope|text_config extracted from the model config",
        "Restore the config.json that belongs to these weights.",
        "structure",
    ),
    Rule(
        "model",
        r"Tokenizer class \w+ does not exist|did not match any variant of untagged enum"
        r"|Can't load (image processor|video processor|feature extractor|tokenizer) for"
        r"|does not appear to have a file named|Unrecognized (image|video) processor",
        "Restore the tokenizer's and the processor's files from the original model.",
    ),
)

RULES = (*HOST, NO_KERNEL, *FLAGS, *GPU, *MODEL)
