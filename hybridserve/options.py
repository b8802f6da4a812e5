"""The engine's options. This one declaration gives Python's keywords, the flags, the checks and the docs."""

import dataclasses
import functools
import inspect
import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Concatenate, Literal, Self, cast, get_args

from hybridserve.utils import arrays, checks, foreign_keywords
from hybridserve.utils.checks import option
from hybridserve.utils.console import log

if TYPE_CHECKING:
    import jax

Dtype = Literal["auto", "bfloat16", "float16", "float32"]
Quantization = Literal[
    "fp8", "int8", "modelopt", "modelopt_fp4", "modelopt_mixed", "compressed-tensors", "auto-round",
    "gptq", "gptq_marlin", "awq", "awq_marlin", "moe_wna16",
]  # fmt: skip
ReasoningParser = Literal[
    "auto", "none", "qwen3", "nemotron_v3", "glm45",
    "qwen3-thinking", "deepseek_r1", "deepseek-r1", "nemotron_3", "nano_v3", "glm47", "kimi_k2",
]  # fmt: skip
ToolCallParser = Literal[
    "auto", "none", "qwen3_coder", "hermes", "nemotron_json", "glm47", "kimi_k2",
    "qwen3_xml", "qwen", "qwen25", "granite4", "glm45", "glm",
]  # fmt: skip
"""In both, the second line has vLLM's and SGLang's other names for the parsers in the first."""

LogprobsMode = Literal["raw_logprobs", "processed_logprobs"]

BlockSize = Literal[8, 16, 32, 64, 128, 256]
BLOCK_SIZES = get_args(BlockSize)

LONGEST_THAT_FITS = -1
"""The max_model_len that "auto" stands for, as in vLLM."""
MAX_DRAFTS = 8
DEFAULT_UTILIZATION = 0.9
DEFAULT_HICACHE_RATIO = 2
_FOLDER_GB, _STORE_SECONDS = 100.0, 10.0
NO_TIERS: dict[str, Any] = {
    "enable_hierarchical_cache": False,
    **dict.fromkeys(("hicache_size", "hicache_ratio", "hicache_storage")),
    "hicache_storage_size": _FOLDER_GB,
    "hicache_timeout": _STORE_SECONDS,
}
"""The options that turn every lower tier off."""
_GIVEN_OTHERWISE = {
    **{
        key: f'give it as hf_overrides={{"{key}": ...}}'
        for key in ("rope_scaling", "rope_parameters", "rope_theta")
    },
    "tokenizer_revision": "revision also applies to the model's own tokenizer. For another revision, "
    "download the tokenizer and give its folder",
    "hf_token": "set HF_TOKEN in the environment",
}
"""Keywords that people bring from vLLM, and what to do here."""
REMOVED_OPTIONS = {"state_memory_fraction": "pages and states now share one budget"}
"""With the reasons. The nearest name in spelling would be bad advice."""

HOST_OPTIONS = "distributed", "nnodes", "node_rank", "master_addr", "master_port"
_HOST = re.compile(r"[\w.-]+|\[?(\w*:){2,}[\w.%]*\]?")
_REVISION = re.compile(r"(?!/|.*\.\.)[^\s\\]+")
"""Git's rules, as far as they matter: the hub's client makes a file's path of it."""
_NOT_A_FOLDER = re.compile(r"\s*(?!(file|local):/)[a-z][a-z0-9+.:_-]*:/", re.IGNORECASE)
_MTP_SPELLINGS = re.compile(r"\A(nextn|\w+_mtp)\Z")
"""Other names for the method mtp: SGLang's, and vLLM's for each family."""
_COMMON_KEYS = "method", "num_speculative_tokens", "draft_cache"
_METHOD_KEYS = {
    "mtp": (),
    "draft_model": ("model", "revision"),
    "eagle3": ("model", "revision"),
    "ngram": ("prompt_lookup_min", "prompt_lookup_max"),
}
_LONGEST_LOOKUP = 16


@dataclasses.dataclass(frozen=True, kw_only=True)
class EngineOptions:
    """The keywords of `LLM` and `AsyncLLM`. The constructor raises `ValueError` for a bad value."""

    revision: str | None = option(None, "The branch, tag or commit of a model on the hub. Default: main.")
    tokenizer: str | os.PathLike[str] | None = option(
        None, "A hub name or a folder whose tokenizer and chat template replace the checkpoint's."
    )
    hf_overrides: Mapping[str, Any] | str | None = option(
        None,
        'Changes to config.json, as in {"rope_parameters": {"rope_type": "yarn", "factor": 4}}.',
    )
    dtype: Dtype = option("auto", "The type of weights and activations; auto is the checkpoint's.")
    kv_cache_dtype: Literal[Dtype, "fp8", "fp8_e4m3"] = option(
        "auto", "The type of cached keys and values; auto follows dtype."
    )
    mamba_ssm_cache_dtype: Dtype = option("auto", "The type of recurrent states; auto is float32.")
    quantization: Quantization | None = option(
        None,
        "fp8 and int8 quantise the weights while they load. A quantised checkpoint needs no option, "
        "and the other names only check its quant_method, so modelopt_fp4 passes on any ModelOpt one.",
    )
    load_format: Literal["auto", "safetensors", "dummy"] = option(
        "auto", "With dummy, weights are random and only config.json is needed."
    )
    tensor_parallel_size: int = option(1, "How many devices each layer is split across.", low=1)
    data_parallel_size: int = option(
        1,
        "How many data-parallel ranks there are. Each has tensor_parallel_size devices and its own cache.",
        low=1,
    )
    enable_expert_parallel: bool = option(
        False, "Gives each device, in all ranks, whole experts instead of a slice of every expert."
    )
    distributed: bool = option(
        False, "Spans all the hosts of a TPU pod or a Slurm job, which JAX finds by itself."
    )
    nnodes: int = option(1, "How many hosts the engine spans. Each runs the same script or command.", low=1)
    node_rank: int = option(0, "Which of the nnodes hosts this is. Host 0 schedules, and the others follow.")
    master_addr: str = option("127.0.0.1", "The name or address at which the other hosts reach host 0.")
    master_port: int = option(29501, "The port on host 0 at which the hosts meet.", low=1, high=65535)
    max_model_len: int | Literal["auto"] | None = option(
        None,
        "The most tokens in a prompt and its reply together. auto or -1 is the longest that fits memory. "
        "Default: the checkpoint's context length.",
    )
    max_num_seqs: int | None = option(
        None,
        "The most requests that run at once on a rank. Default: 32 on a CPU and 256 on an accelerator, "
        "or down to 64 on one that the weights nearly fill.",
        low=1,
    )
    max_num_batched_tokens: int | None = option(
        None,
        "The most tokens in one step of a rank. Default: 512 on a CPU and 8192 on an accelerator, "
        "or down to 2048 on one that the weights nearly fill.",
        low=1,
    )
    scheduling_policy: Literal["fcfs", "priority"] = option(
        "fcfs", "With priority, a request may have a priority, and lower values start first."
    )
    block_size: BlockSize | None = option(
        None,
        "Tokens in a page (a KV cache block). Default: 128 on a TPU, and otherwise 16. A hit can end inside "
        "a page. It is raised if a kernel needs larger pages for recurrent states.",
        low=1,
    )
    gpu_memory_utilization: float = option(
        DEFAULT_UTILIZATION,
        "The share of an accelerator's memory to use in all. On a CPU it scales a budget of at most 2 GiB.",
        low=0,
        high=1,
        above=True,
    )
    kv_cache_memory_bytes: int | None = option(
        None,
        "The exact bytes for pages and states together on each device, in place of gpu_memory_utilization.",
        low=1,
    )
    enable_prefix_caching: bool = option(True, "Whether requests reuse what earlier ones computed.")
    mamba_cache_mode: Literal["none", "align", "all"] = option(
        "align",
        "Where snapshots of recurrent states are saved: where later requests will resume (align), "
        "at every page's end too (all), or nowhere (none).",
    )
    enable_hierarchical_cache: bool = option(
        False,
        "Whether host memory keeps what the devices evict. "
        "hicache_size, hicache_ratio and hicache_storage each imply it.",
    )
    hicache_size: float | None = option(
        None,
        "The most GB of host memory, for pages, states and drafts together. With 0, only storage is used.",
        low=0,
    )
    hicache_ratio: float | None = option(
        None,
        "Host memory as a multiple of the devices' caches, in place of hicache_size. "
        "Default: 2, up to half the RAM.",
        low=0,
        above=True,
    )
    hicache_storage: str | os.PathLike[str] | None = option(
        None,
        "Cache storage that outlives the engine: a folder, or a URL (redis://, s3://, gs://, mooncake://).",
        secret=True,  # a URL may hold a password
    )
    hicache_storage_size: float = option(
        _FOLDER_GB, "The most GB in a hicache_storage folder.", low=0, above=True
    )
    hicache_timeout: float = option(
        _STORE_SECONDS,
        "How many seconds a request waits for storage before its prefix is computed instead.",
        low=0,
        above=True,
    )
    speculative_config: Mapping[str, Any] | str | None = option(
        None, 'Turns on speculative decoding, as in {"method": "mtp", "num_speculative_tokens": 1}.'
    )
    enable_lora: bool = option(False, "Lets requests use LoRA adapters. It makes every step slower.")
    max_loras: int = option(
        4, "With enable_lora, the most adapters in one batch. Requests for others wait.", low=1, high=256
    )
    max_lora_rank: int = option(16, "With enable_lora, the highest rank of an adapter.", low=1, high=512)
    logprobs_mode: LogprobsMode = option(
        "raw_logprobs",
        "Whether a reply's logprobs are the model's own (raw), or those that its tokens were drawn with, "
        "after penalties, temperature, top-k, top-p and min-p (processed).",
    )
    language_model_only: bool = option(
        False, "Refuses images, so that no memory or start-up time goes to the vision encoder."
    )
    max_image_tokens: int = option(
        16384,
        "The most tokens in one image. A larger image is scaled down. A lower limit saves memory.",
        low=1,
    )
    kernels: Literal["auto", "xla", "gpu", "gpu-mma", "tpu"] = option(
        "auto",
        "Which back end serves each op. gpu-mma makes a Hopper GPU run the other generations' kernels. "
        "On a CPU, the kernels for GPUs and TPUs are interpreted.",
    )
    reasoning_parser: ReasoningParser = option(
        "auto", "The parser for a chat reply's reasoning; auto chooses by the chat template."
    )
    tool_call_parser: ToolCallParser = option(
        "auto", "The parser for tool calls; auto chooses by the chat template."
    )
    chat_template: str | os.PathLike[str] | None = option(
        None, "A Jinja file, or a template's text, in place of the checkpoint's chat template."
    )
    generation_config: str | os.PathLike[str] = option(
        "auto",
        "Where sampling defaults come from: the checkpoint (auto), nowhere (vllm), "
        "or the generation_config.json in a folder.",
    )
    override_generation_config: Mapping[str, Any] | str | None = option(
        None,
        'Sampling defaults that win over those, as in {"temperature": 0.5}. '
        "A max_new_tokens here, or in that folder, limits every reply.",
    )
    seed: int = option(0, "Seeds the requests that have no seed of their own, and dummy weights.", low=0)

    def __post_init__(self) -> None:
        object.__setattr__(self, "seed", arrays.plain_seed(self.seed))
        for name in "dtype", "kv_cache_dtype", "mamba_ssm_cache_dtype":
            object.__setattr__(self, name, arrays.plain_dtype(getattr(self, name)))
        checks.declared_options(self, skip=["node_rank", "max_model_len"])  # which are checked below
        self._check_length()
        self._check_generation_config()
        if not isinstance(self.chat_template, str | os.PathLike | None):
            raise ValueError(
                f"chat_template must be a file's path or Jinja text, not {self.chat_template!r}."
            )
        if self.max_num_batched_tokens is not None and self.window > self.max_num_batched_tokens:
            raise ValueError(
                f"max_num_batched_tokens must hold a token and its drafts: at least {self.window}."
            )
        self._check_checkpoint()
        self._check_hosts()
        self._check_tiers()
        _ = self.speculation  # so that a bad one fails here

    def _check_length(self) -> None:
        if self.max_model_len == "auto":
            object.__setattr__(self, "max_model_len", LONGEST_THAT_FITS)
        elif self.max_model_len is not None and self.max_model_len != LONGEST_THAT_FITS:
            checks.integer("max_model_len", self.max_model_len, low=1)

    def _check_generation_config(self) -> None:
        if not isinstance(source := self.generation_config, str | os.PathLike) or source == "":
            raise ValueError(f"generation_config must be auto, vllm or a folder, not {source!r}.")
        object.__setattr__(self, "generation_config", os.fspath(source))
        self._make_plain("override_generation_config", '{"temperature": 0.5}')

    def _make_plain(self, name: str, example: str) -> None:
        """Gives an object one form, so that hosts, jobs and evaluations compare it however it was written."""
        object.__setattr__(self, name, _plain_object(name, getattr(self, name), example))

    def _check_checkpoint(self) -> None:
        _check_revision("revision", self.revision)
        if not isinstance(self.tokenizer, str | os.PathLike | None) or self.tokenizer == "":
            raise ValueError(f"tokenizer must be a hub name or a folder, not {self.tokenizer!r}.")
        self._make_plain("hf_overrides", '{"text_config": {"rope_theta": 1000000}}')

    def _check_hosts(self) -> None:
        given = [name for name in HOST_OPTIONS[1:] if getattr(self, name) != getattr(EngineOptions, name)]
        if self.distributed and given:
            raise ValueError(f"With distributed, JAX finds the hosts itself, so {given[0]} must not be set.")
        checks.integer(f"With nnodes={self.nnodes}, node_rank", self.node_rank, 0, self.nnodes - 1)
        if not (isinstance(self.master_addr, str) and _HOST.fullmatch(self.master_addr)):
            raise ValueError(f"master_addr must be a name or address with no port, not {self.master_addr!r}.")
        if (devices := self.tensor_parallel_size * self.data_parallel_size) % self.nnodes:
            raise ValueError(
                f"tensor_parallel_size times data_parallel_size is {devices}, which {self.nnodes} hosts "
                "(nnodes) cannot share evenly; it counts the devices of all hosts."
            )

    def _check_tiers(self) -> None:
        if not isinstance(self.hicache_storage, str | os.PathLike | None) or self.hicache_storage == "":
            raise ValueError("hicache_storage must be a folder or a URL.")
        if self.enable_hierarchical_cache and self.hicache_size == 0 and not self.tiered:
            raise ValueError("With hicache_size=0 there is no host tier, so hicache_storage is needed.")
        if self.tiered and not self.enable_prefix_caching:
            raise ValueError(
                "The hierarchical cache extends the prefix cache, so it needs enable_prefix_caching."
            )
        if self.hicache_storage is None:
            for name in "hicache_storage_size", "hicache_timeout":
                if getattr(self, name) != NO_TIERS[name]:
                    raise ValueError(f"{name} is a setting of the store, so it needs hicache_storage.")
        elif self.hicache_storage_size != _FOLDER_GB and _NOT_A_FOLDER.match(os.fspath(self.hicache_storage)):
            raise ValueError(
                "hicache_storage_size limits only a folder; leave it out, and limit this store in its own "
                "way, such as Redis's maxmemory or a bucket's lifecycle rules."
            )

    @property
    def tiered(self) -> bool:
        """Whether the cache has a tier below the devices: host memory, storage or both."""
        by_default = self.enable_hierarchical_cache and self.hicache_size is None
        return bool(by_default or self.hicache_size or self.hicache_ratio or self.hicache_storage)

    @property
    def fixed_model_len(self) -> int | None:
        """`max_model_len`, if it is a number of tokens."""
        return None if self.max_model_len == LONGEST_THAT_FITS else cast(int | None, self.max_model_len)

    @property
    def overrides(self) -> dict[str, Any] | None:
        """`hf_overrides`, which the constructor has made a dict."""
        return cast(dict[str, Any] | None, self.hf_overrides)

    @property
    def many_hosts(self) -> bool:
        return self.distributed or self.nnodes > 1

    def require_one_host(self, command: str) -> None:
        if self.many_hosts:
            flag = "--distributed" if self.distributed else "--nnodes"
            raise ValueError(f"{command} runs on one host, so it takes no {flag}.")

    @functools.cached_property
    def speculation(self) -> "Speculation | None":
        return None if self.speculative_config is None else Speculation.from_config(self.speculative_config)

    @property
    def window(self) -> int:
        """The length of the verify window: a request's last token, and its drafts."""
        return 1 + (self.speculation.drafts if self.speculation else 0)

    @classmethod
    def check_names(cls, keywords: dict[str, Any]) -> None:
        """Raises `ValueError` for a keyword that is not an option, and suggests the nearest one."""
        if removed := keywords.keys() & REMOVED_OPTIONS:
            raise ValueError(
                f"{(name := min(removed))} is gone, since {REMOVED_OPTIONS[name]}; leave it out."
            )
        if elsewhere := keywords.keys() & _GIVEN_OTHERWISE:
            raise ValueError(f"There is no option {(name := min(elsewhere))!r}; {_GIVEN_OTHERWISE[name]}.")
        names = [field.name for field in dataclasses.fields(cls)]
        for name, value in keywords.items():
            if name not in names and (refusal := foreign_keywords.refusal(name, value)):
                raise ValueError(refusal)
        checks.known_names("option", keywords, names)

    @classmethod
    def drop_idle(cls, keywords: dict[str, Any]) -> None:
        """Removes the keywords of vLLM's that have no effect here, and logs their names."""
        foreign = sorted(keywords.keys() - {field.name for field in dataclasses.fields(cls)})
        if idle := [name for name in foreign if foreign_keywords.has_no_effect(name, keywords[name])]:
            never_run = " No checkpoint's code is ever run." * bool(keywords.get("trust_remote_code"))
            log.info(f"These options have no effect here: {', '.join(idle)}.{never_run}")
        for name in idle:
            del keywords[name]

    @classmethod
    def from_keywords(cls, keywords: dict[str, Any]) -> Self:
        cls.check_names(keywords)
        return cls(**keywords)


@dataclasses.dataclass(frozen=True)
class EngineArgs(EngineOptions):
    """A model and its options. Only its signature is used: `LLM` and `AsyncLLM` take it for theirs."""

    model: str | os.PathLike[str]
    devices: "Sequence[jax.Device] | None" = dataclasses.field(default=None, kw_only=True)
    mesh: "jax.sharding.Mesh | None" = dataclasses.field(default=None, kw_only=True)


def with_signature_of[**Arguments](
    source: Callable[Arguments, object],
) -> Callable[[Callable[..., None]], Callable[Concatenate[Any, Arguments], None]]:
    """Shows type checkers, editors and `help` the arguments of `source` in place of a method's `**kwargs`."""

    def decorate(method: Any) -> Any:
        instance, *_ = inspect.signature(method).parameters.values()
        signature = inspect.signature(source)
        method.__signature__ = signature.replace(parameters=[instance, *signature.parameters.values()])
        return method

    return decorate


@dataclasses.dataclass(frozen=True)
class Speculation:
    """A checked `speculative_config`, with its defaults filled in."""

    method: str
    drafts: int
    """How many tokens are drafted for each step."""
    sidecar: bool
    """Whether the drafter's pages are a cache group of their own."""
    model: str | None
    lookup: tuple[int, int]
    """The shortest and longest match that `ngram` looks for."""
    revision: str | None = None
    """Of `model`."""

    @classmethod
    def from_config(cls, config: Any) -> Self:
        """Takes a dict, or its JSON."""
        given = _as_mapping("speculative_config", config, '{"method": "mtp"}')
        values = {key: value for key, value in given.items() if value is not None}
        every_key = {*_COMMON_KEYS, *(key for keys in _METHOD_KEYS.values() for key in keys)}
        checks.known_names("speculative_config key", values, every_key)
        if not values.keys() & {"method", "model"}:
            raise ValueError(f'speculative_config needs a "method": one of {", ".join(_METHOD_KEYS)}.')
        method: Any = values.get("method", "draft_model")
        method = _MTP_SPELLINGS.sub("mtp", method.lower()) if isinstance(method, str) else method
        checks.one_of("speculative_config's method", method, list(_METHOD_KEYS))
        if stray := values.keys() - {*_COMMON_KEYS, *_METHOD_KEYS[method]}:
            raise ValueError(f"The speculative method {method} takes no {min(stray)}.")

        model = values.get("model")
        if "model" in _METHOD_KEYS[method] and not isinstance(model, str | os.PathLike):
            raise ValueError(f'The speculative method {method} needs a "model": a hub name or a folder.')
        caches = ["sidecar"] if method == "draft_model" else ["packed", "sidecar"]
        cache = values.get("draft_cache", caches[0])
        checks.one_of(f"With {method}, draft_cache", cache, caches)
        drafts = values.get("num_speculative_tokens", 1)
        drafts = checks.integer("num_speculative_tokens", drafts, 1, MAX_DRAFTS)
        shortest = checks.integer("prompt_lookup_min", values.get("prompt_lookup_min", 1), 1, _LONGEST_LOOKUP)
        longest = values.get("prompt_lookup_max", max(shortest, 5))
        longest = checks.integer("prompt_lookup_max", longest, shortest, _LONGEST_LOOKUP)
        _check_revision("speculative_config's revision", revision := values.get("revision"))
        model = model and os.fspath(model)
        return cls(method, drafts, cache == "sidecar", model, (shortest, longest), revision)


def _check_revision(name: str, revision: Any) -> None:
    if revision is not None and not (isinstance(revision, str) and _REVISION.fullmatch(revision)):
        raise ValueError(f"{name} must be a string that names a branch, a tag or a commit, not {revision!r}.")


def _plain_object(name: str, given: Any, example: str) -> dict[str, Any] | None:
    """A copy in JSON's own types, with sorted keys."""
    if given is None:
        return None
    values = _as_mapping(name, given, example)
    try:
        text = json.dumps(values, sort_keys=True, allow_nan=False, default=dict)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} may hold only what JSON can, unlike {given!r}.") from error
    return json.loads(text) or None


def _as_mapping(name: str, config: Any, example: str) -> Mapping[str, Any]:
    try:
        values = json.loads(config) if isinstance(config, str) else config
    except ValueError:
        values = None
    if not isinstance(values, Mapping):
        raise ValueError(f"{name} must be a dict or JSON object like {example}, not {config!r}.")
    return values
