"""In float32 the engine gives transformers' tokens and logprobs, however a request is served."""

import pytest

from hybridserve import LLM, SamplingParams
from tests.engines import SMALL, engine, fill_pools_with_nan, for_models, on_worker_of
from tests.recorded import MODELS, cases, replay, shortened

DENSE = "qwen3_5", "llama", "recall"
every_model = for_models(*DENSE)


@every_model
def test_alone(name):
    llm = engine(name, enable_prefix_caching=False)
    for case in cases(name):
        replay(llm, [case])


@every_model
@pytest.mark.parametrize("mode", ["align", "all", "none"])
def test_batched_and_then_warm(name, mode):
    llm = engine(name, mamba_cache_mode=mode, slots=200)
    some = cases(name)[:12] if mode != "align" else cases(name)
    replay(llm, some)
    reuses = mode != "none" or name == "llama"
    for output in replay(llm, some):
        assert output.num_cached_tokens == (len(output.prompt_token_ids) - 1) * reuses


@every_model
def test_chunked(name):
    replay(engine(name, step_tokens=13), cases(name)[:12])


@every_model
def test_under_preemption(name):
    """Each pair starts together in a pool with too few pages for both replies."""
    pairs = {"recall": [(0, 3, 7), (3, 4, 10)]}.get(name, [(3, 4, 9), (2, 3, 6)])
    for first, second, pages in pairs:
        llm = engine(name, pages=pages, slots=2)
        replay(llm, [cases(name)[first], cases(name)[second]])
        assert llm.stats().preemptions > 0


@on_worker_of("recall")
def test_chat_renders_the_recorded_prompts_and_ends_by_itself():
    llm = engine("recall")
    for case in cases("recall")[:8]:
        (output,) = llm.chat(
            case["messages"], SamplingParams(temperature=0, max_tokens=48), tools=case["tools"]
        )
        reply = output.outputs[0]
        assert output.prompt_token_ids == case["prompt_token_ids"]
        assert (reply.token_ids, reply.text, reply.finish_reason) == (case["token_ids"], case["text"], "stop")


@pytest.mark.slow
def test_in_bfloat16_the_recall_model_recalls_the_same_codes():
    with LLM("demo", **SMALL | {"dtype": "bfloat16"}) as llm:
        for case in cases("recall"):
            (output,) = llm.chat(
                case["messages"], SamplingParams(temperature=0, max_tokens=48), tools=case["tools"]
            )
            assert output.outputs[0].text.split("</think>")[1] == case["text"].split("</think>")[1]


@pytest.mark.slow
@pytest.mark.parametrize("kernels", ["gpu", pytest.param("tpu", marks=pytest.mark.exhaustive)])
def test_the_recall_model_on_the_interpreted_kernels(kernels):
    some, options = [shortened(cases("recall")[0], 3)], {"max_num_seqs": 2, "max_model_len": 64}
    with LLM(MODELS["recall"], **SMALL | options, kernels=kernels, kv_cache_memory_bytes=1 << 20) as llm:
        assert {str(choice.backend) for choice in llm._engine.executor.kernels.choices} == {
            f"{kernels} (interpreted)"
        }
        fill_pools_with_nan(llm)  # a new prompt must ignore what its slot and pages held
        replay(llm, some)
        assert replay(llm, some[-1:])[0].num_cached_tokens > 0


@pytest.mark.slow
def test_smollm2_gives_the_tokens_of_transformers():
    with LLM("HuggingFaceTB/SmolLM2-135M-Instruct", **SMALL, kv_cache_memory_bytes=128 << 20) as llm:
        recorded = cases("smollm2")
        replay(llm, recorded)
        outputs = llm.chat(
            [case["messages"] for case in recorded], SamplingParams(temperature=0, max_tokens=32)
        )
    for output, case in zip(outputs, recorded, strict=True):
        assert output.prompt_token_ids == case["prompt_token_ids"]
        assert (output.outputs[0].token_ids, output.outputs[0].text) == (case["token_ids"], case["text"])
        assert output.num_cached_tokens == len(case["prompt_token_ids"]) - 1
