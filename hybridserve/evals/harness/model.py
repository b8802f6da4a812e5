"""The model that lm-eval knows as "hybridserve". Its arguments have the names of lm-eval's vLLM model."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import lm_eval.models  # noqa: F401  (lm-eval registers its own models only while it knows of no other)
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, hash_string, make_disjoint_window

from hybridserve.evals.harness import arguments, passwords, scoring
from hybridserve.evals.journal import Journal
from hybridserve.llm import LLM
from hybridserve.options import EngineOptions
from hybridserve.outputs import RequestOutput
from hybridserve.sampling_params import SamplingParams
from hybridserve.text.chat import require_template
from hybridserve.utils import checks

passwords.filter_logs()


@register_model("hybridserve")
class HarnessModel(TemplateLM):
    """`pretrained` is a hub name, a folder, "demo" or an `LLM`. Other keywords are the engine's options."""

    def __init__(
        self,
        pretrained: str | LLM | None = None,
        *,
        max_gen_toks: int = 256,
        add_bos_token: bool | None = None,
        prefix_token_id: int | None = None,
        enable_thinking: bool | None = None,
        think_end_token: str | None = None,
        chat_template_args: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        self._max_gen_toks = checks.integer("max_gen_toks", max_gen_toks, low=1)
        self._add_bos_token, self._prefix_token_id = add_bos_token, prefix_token_id
        self._think_end_token = think_end_token
        self._template_args = _template_args(chat_template_args, enable_thinking, think_end_token)

        options = arguments.engine_options(options)
        self.llm = _engine(pretrained, options)
        self.tokenizer: Any = self.llm.get_tokenizer()
        if self.tokenizer is None:
            raise ValueError("This checkpoint has no tokenizer, which lm-eval needs.")
        limits = self.llm._input_processor.limits
        wanted = EngineOptions(max_model_len=options.get("max_model_len")).fixed_model_len
        self.max_length = min(limits.longest, wanted or limits.context)
        self.generated_tokens: Counter[tuple[str, int]] = Counter()
        self.finish_reasons: defaultdict[tuple[str, int], set[str]] = defaultdict(set)
        """This and `generated_tokens` are keyed by task and document."""
        self.journal: Journal | None = None
        """Set by `eval`, which compares this engine's scores with those of others."""

    @classmethod
    def create_from_arg_obj(cls, arg_dict: dict[str, Any], additional_config: Any = None) -> Self:
        passwords.hide_in(arg_dict)  # lm-eval goes on to copy this dict into its results
        return super().create_from_arg_obj(passwords.restored(arg_dict), additional_config)

    @classmethod
    def create_from_arg_string(cls, arg_string: str, additional_config: Any = None) -> Self:
        if passwords.hidden_in_text(arg_string) != arg_string:
            raise ValueError(
                "lm-eval would save the password in model_args; give them as a dict, not a string."
            )
        return super().create_from_arg_string(arg_string, additional_config)

    @property
    def eot_token_id(self) -> int:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        """The token that stands in for an empty context."""
        for token in self._prefix_token_id, self.tokenizer.bos_token_id, self.eot_token_id:
            if token is not None:
                return token
        raise ValueError(
            "The tokenizer has no start or end token to score a text from; give prefix_token_id."
        )

    @property
    def tokenizer_name(self) -> str:
        """The key of lm-eval's cache of rendered requests, so it covers the template and its arguments."""
        parts = self.tokenizer.name_or_path, self.tokenizer.chat_template, self._template_args
        return hash_string(repr(parts))

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        if add_special_tokens is None:
            start = self.tokenizer.bos_token  # a chat template writes its own
            add_special_tokens = self._add_bos_token is not False and not (start and string.startswith(start))
        return self.tokenizer.encode(string, add_special_tokens=add_special_tokens)

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        require_template(self.tokenizer)
        try:
            return self.tokenizer.apply_chat_template(
                chat_history,
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=not add_generation_prompt,
                **self._template_args,
            )
        except Exception as error:  # a template is the checkpoint's own program, and can raise anything
            cause = " ".join(str(error).split()).rstrip(".")
            raise ValueError(f"The chat template refused the task's messages ({cause}).") from error

    def _loglikelihood_tokens(
        self, requests: Sequence[tuple[tuple[str, str], list[int], list[int]]], disable_tqdm: bool = False
    ) -> list[tuple[float, bool]]:
        # A context of white space alone has moved into its continuation.
        pairs = [(context or [self.prefix_token_id], continuation) for _, context, continuation in requests]
        self._require_room(len(context) + len(continuation) + 1 for context, continuation in pairs)
        results = {}
        for index, likelihood in self._score(pairs, disable_tqdm):
            results[index] = likelihood.logprob, likelihood.is_greedy
            self.cache_hook.add_partial("loglikelihood", requests[index][0], results[index])
        return [results[index] for index in range(len(requests))]

    def loglikelihood_rolling(self, requests: Sequence[Instance], disable_tqdm: bool = False) -> list[float]:
        span = self.max_length - 2  # a window has a token before it, and one is sampled after it
        owners, windows = [], []
        for owner, request in enumerate(requests):
            self._require_room([len(tokens := self.tok_encode(request.args[0])) + 2])
            for window in get_rolling_token_windows(tokens, self.prefix_token_id, span, 1):
                owners.append(owner)
                windows.append(make_disjoint_window(window))
        parts: list[list[float]] = [[] for _ in requests]
        counts = Counter(owners)
        for index, likelihood in self._score(windows, disable_tqdm):
            parts[owner := owners[index]].append(likelihood.logprob)
            if len(parts[owner]) == counts[owner]:
                total = math.fsum(parts[owner])
                self.cache_hook.add_partial("loglikelihood_rolling", requests[owner].args, total)
        return [math.fsum(logprobs) for logprobs in parts]

    def generate_until(self, requests: Sequence[Instance], disable_tqdm: bool = False) -> list[str]:
        generations = [normalize_gen_kwargs(request.args[1], self._max_gen_toks) for request in requests]
        # A task's stop strings are for the answer, and would cut reasoning short.
        params = [arguments.sampling_params(each, stops=not self._think_end_token) for each in generations]
        encoded = [self.tok_encode(request.args[0]) or [self.prefix_token_id] for request in requests]
        rooms = [self._room_before(generation["max_gen_toks"]) for generation in generations]
        contexts = list(zip(encoded, rooms, strict=True))
        self._require_room(len(tokens) + self.max_length - room for tokens, room in contexts)
        prompts = zip(scoring.truncated(contexts, self.max_length), params, strict=True)
        texts = [""] * len(requests)
        for index, (text, tokens, finish_reason) in scoring.answers(
            self.llm, prompts, _reply, self.journal, show_progress=not disable_tqdm
        ):
            request, until = requests[index], generations[index]["until"]
            texts[index] = postprocess_generated_text(text, until, self._think_end_token)
            self.generated_tokens[request.task_name, request.doc_id] += tokens
            self.finish_reasons[request.task_name, request.doc_id].add(finish_reason)
            self.cache_hook.add_partial("generate_until", request.args, texts[index])
        return texts

    def _score(self, pairs: list[scoring.Pair], quiet: bool) -> Iterable[tuple[int, scoring.Likelihood]]:
        return scoring.score(self.llm, pairs, self.max_length, self.journal, show_progress=not quiet)

    def _require_room(self, lengths: Iterable[int]) -> None:
        """Under `eval`, refuses to truncate to the cache's size, which differs between configurations."""
        limited_by_cache = self.max_length < self.llm._input_processor.limits.context
        if self.journal and limited_by_cache and (longest := max(lengths, default=0)) > self.max_length:
            raise ValueError(
                f"A request needs {longest:,} tokens, and this configuration's cache holds "
                f"{self.max_length:,}. Give it more memory, or set --max-model-len to at most that, so that "
                "all cut inputs alike."
            )

    def _room_before(self, reply: int) -> int:
        if reply >= self.max_length:
            raise ValueError(
                f"max_gen_toks is {reply:,}, which leaves no room for a prompt in {self.max_length:,} tokens."
            )
        return self.max_length - reply


def _reply(output: RequestOutput, _: SamplingParams) -> list[Any]:
    (reply,) = output.outputs
    return [reply.text, len(reply.token_ids), reply.finish_reason]


def _engine(pretrained: str | LLM | None, options: Mapping[str, Any]) -> LLM:
    if pretrained is None:
        raise ValueError('model_args must give pretrained: a hub name, a folder or "demo".')
    if (length := options.get("max_model_len")) not in (None, "auto", -1):
        checks.integer("max_model_len", length, low=3)
    if not isinstance(pretrained, LLM):
        return LLM(pretrained, **options)
    if unused := sorted(options.keys() - {"max_model_len"}):
        raise ValueError(f"{unused[0]} cannot be set on an LLM that is already loaded.")
    return pretrained


def _template_args(given: Any, enable_thinking: bool | None, think_end_token: Any) -> dict[str, Any]:
    if not isinstance(given, Mapping | None):
        raise ValueError("chat_template_args must be a dict; give model_args as one JSON object.")
    if not isinstance(think_end_token, str | None):
        raise ValueError(f'think_end_token must be text such as "</think>", not {think_end_token!r}.')
    args = dict(given or {}) | ({} if enable_thinking is None else {"enable_thinking": enable_thinking})
    if args.get("enable_thinking") and not think_end_token:
        raise ValueError("enable_thinking needs think_end_token, or reasoning would be scored as the answer.")
    return args
