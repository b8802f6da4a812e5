"""lm-eval on the local tasks, held to what its `hf` model recorded with transformers.

lm-eval is imported late, so that this module can be collected without it.
"""

import dataclasses
import functools
import json
import runpy
import shutil
import sys
from pathlib import Path

import pytest

from hybridserve.cli import main
from hybridserve.evals.harness import scoring
from hybridserve.evals.journal import Journal
from hybridserve.models.checkpoint.files import find_checkpoint
from tests.engines import engine, on_worker_of, shared_programs
from tests.recorded import FIXTURES, LOGPROB_TOLERANCE, cases
from tests.servers import MODEL, serving
from tests.tools.stores import stand_in_for_stores

pytestmark = [pytest.mark.slow, on_worker_of("recall")]
TASKS = FIXTURES / "harness"
RAW = ["recall_choice", "recall_rolling", "recall_generate"]
CHAT = ["recall_chat_choice", "recall_chat_generate"]
NOTES = "Notes: otter 482. heron 907. yak 236. puffin 564."


@pytest.fixture(autouse=True)
def _offline(monkeypatch, tmp_path_factory):
    """Unless it is offline, `datasets` reports each load of a local file to its makers."""
    import datasets.config

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path_factory.getbasetemp() / "datasets")
    monkeypatch.chdir(FIXTURES.parent.parent)


@pytest.fixture
def only_local_tasks(monkeypatch):
    """Indexing lm-eval's own takes many seconds."""
    from lm_eval.tasks import TaskManager

    local = functools.partialmethod(TaskManager.__init__, include_defaults=False)
    monkeypatch.setattr(TaskManager, "__init__", local)


def model_on(llm, **arguments):
    from hybridserve.evals.harness.model import HarnessModel

    return HarnessModel(llm, **arguments)


def requests(*arguments):
    from lm_eval.api.instance import Instance

    return [Instance("generate_until", {}, each, 0) for each in arguments]


def evaluate(model, tasks, **options):
    from lm_eval import simple_evaluate
    from lm_eval.tasks import TaskManager

    manager = TaskManager(include_path=TASKS, include_defaults=False)
    return simple_evaluate(model=model, tasks=tasks, task_manager=manager, bootstrap_iters=0, **options)[
        "samples"
    ]


def recorded(run, task):
    return [case for case in cases("harness") if (case["run"], case["task"]) == (run, task)]


def assert_matches_transformers(samples, run, tasks):
    for task in tasks:
        responses = [response for sample in samples[task] for (response,) in sample["resps"]]
        worst = 0
        for response, case in zip(responses, recorded(run, task), strict=True):
            if "text" in case:
                assert response == case["text"]
                continue
            if "is_greedy" in case:
                response, is_greedy = response
                assert str(is_greedy) == str(case["is_greedy"])  # lm-eval's files hold strings
            worst = max(worst, abs(float(response) - case["logprob"]) / case["tokens"])
        print(f"{run} {task}: {len(responses)} responses, at worst {worst:.1e} a token")
        assert responses and worst <= LOGPROB_TOLERANCE


@pytest.fixture
def sharing():
    with shared_programs("recall"):
        yield


@pytest.fixture
def launch(monkeypatch, sharing, only_local_tasks):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["harness", "--include_path", str(TASKS), *map(str, arguments)])
        monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")  # lm-eval sets it, and this puts it back
        runpy.run_module("hybridserve.evals.harness", run_name="__main__")

    return run


def test_the_registered_model_matches_transformers_from_the_command_line(launch, tmp_path):
    model = "--model", "hybridserve", "--model_args", "pretrained=demo,dtype=float32,tensor_parallel_size=1"
    launch(*model, "--tasks", ",".join(RAW), "--log_samples", "--output_path", tmp_path)
    files = {task: next(tmp_path.rglob(f"samples_{task}_*")) for task in RAW}
    samples = {task: map(json.loads, file.read_text().splitlines()) for task, file in files.items()}
    assert_matches_transformers(samples, "whole", RAW)


@pytest.mark.parametrize(("batch_size", "tokenizer"), [(1, "the server's"), (4, "local")])
def test_the_completions_route_matches_transformers(batch_size, tokenizer):
    with serving("recall") as url:
        arguments = {"model": MODEL, "base_url": f"{url}/v1/completions", "max_retries": 1}
        if tokenizer == "local":
            arguments |= {
                "tokenizer_backend": "huggingface",
                "tokenizer": str(find_checkpoint("demo", weights=False)),
            }
        samples = evaluate("local-completions", RAW, model_args=arguments, batch_size=batch_size)
    assert_matches_transformers(samples, "whole", RAW)


@pytest.mark.parametrize(("name", "at_once"), [("recall", 2048), ("recall+mtp1", 3)])
def test_later_choices_reuse_their_context(name, at_once, monkeypatch):
    monkeypatch.setattr(scoring, "REQUESTS_AT_ONCE", at_once)
    llm = engine(name)
    assert_matches_transformers(evaluate(model_on(llm), ["recall_choice"]), "whole", ["recall_choice"])
    # A context's last token is computed again, for its logits.
    later = [case for index, case in enumerate(recorded("whole", "recall_choice")) if index % 4]
    assert llm.stats().cached_tokens >= sum(case["context_tokens"] - 1 for case in later)


def test_a_narrow_context_cuts_and_rolls_as_transformers_does_and_says_so(caplog):
    assert_matches_transformers(evaluate(model_on(engine("recall"), max_length=48), RAW), "narrow", RAW)
    assert sorted(message for message in caplog.messages if "were cut" in message) == [
        f"{cut} requests do not fit in 48 tokens, "
        f"so up to {most} tokens were cut from the start of their contexts."
        for cut, most in [("20 of 24", 104), ("5 of 6", 107)]
    ]


def test_a_pool_smaller_than_the_context_is_the_limit():
    model = model_on(engine("recall", pages=4))
    assert model.max_length <= 64
    assert model.loglikelihood(requests((NOTES * 5 + " heron", " 907")))[0][0] < 0
    assert model.generate_until(requests((NOTES * 5 + " heron", {"max_gen_toks": 4})))[0]


def test_chat_templates_match_transformers():
    model = model_on(engine("recall"), think_end_token="</think>")
    assert_matches_transformers(evaluate(model, CHAT, apply_chat_template=True), "chat", CHAT)


def test_a_stop_string_in_the_reasoning_does_not_end_the_reply():
    model = model_on(engine("recall"), think_end_token="</think>")
    chat = [{"role": "system", "content": NOTES}, {"role": "user", "content": "What is the code for yak?"}]
    assert model.generate_until(requests((model.apply_chat_template(chat), {"until": "."}))) == [
        "It is yak 236"
    ]


def test_template_arguments_reach_the_template_and_key_the_request_cache():
    llm = engine("recall")
    plain, keeping = model_on(llm), model_on(llm, chat_template_args={"keep_reasoning": True})
    chat = [{"role": role, "content": "A"} for role in ("user", "assistant", "user")]
    assert [model.apply_chat_template(chat).count("<think>") for model in (plain, keeping)] == [1, 2]
    assert plain.tokenizer_name != keeping.tokenizer_name


def test_empty_texts_are_scored():
    model = model_on(engine("recall"))
    no_context, blank, nothing = model.loglikelihood(requests(("", " otter"), (" ", "otter"), (NOTES, "")))
    assert no_context[0] == pytest.approx(blank[0], abs=1e-3) and nothing == (0.0, True)
    assert model.loglikelihood_rolling(requests(("",), (" otter",))) == pytest.approx([0, blank[0]], abs=1e-3)
    assert len(model.generate_until(requests(("", {"max_gen_toks": 2})))) == 1


def test_what_cannot_fit_is_refused():
    model = model_on(engine("recall"), max_model_len=16)
    with pytest.raises(ValueError, match="too many to score in a context of 16"):
        model.loglikelihood(requests(("Notes:", NOTES)))
    with pytest.raises(ValueError, match="max_gen_toks is 256, which leaves no room"):
        model.generate_until(requests((NOTES, {})))


@pytest.mark.parametrize(
    ("model_args", "message"),
    [
        ("dtype=float32", "must give pretrained"),
        ("pretrained=demo,max_num_seq=4", "did you mean 'max_num_seqs'"),
        ("pretrained=demo,enable_thinking=True", "needs think_end_token"),
    ],
)
def test_bad_model_args_end_the_command_with_one_line(launch, capsys, model_args, message):
    with pytest.raises(SystemExit) as exit_:
        launch("--model", "hybridserve", "--model_args", model_args, "--tasks", "recall_choice")
    last = capsys.readouterr().err.splitlines()[-1]
    assert exit_.value.code == 2 and last.startswith("hybridserve: error:") and message in last


def suite_of(*tasks, include_path=TASKS, limit=None):
    from hybridserve.evals.harness.suite import HarnessSuite

    return HarnessSuite(tasks, include_path, limit)


def run(suite, llm, journal_file):
    with Journal(journal_file, "cold", dict) as journal:
        return suite.run(llm, journal_file.parent, journal)


def test_the_suite_scores_each_document_the_same_cold_and_warm(tmp_path):
    suite = suite_of(",".join(RAW), limit=2)
    identity = json.dumps(suite.identity())
    cold = run(suite, engine("recall", enable_prefix_caching=False), tmp_path / "cold")
    warm = run(suite, engine("recall+mtp1"), tmp_path / "warm")
    assert [dataclasses.replace(each, score=pytest.approx(each.score, abs=1e-3)) for each in cold] == warm
    assert json.dumps(suite.identity()) == identity

    outcomes = {outcome.id: dataclasses.astuple(outcome)[1:5] for outcome in cold}
    first = json.loads((TASKS / "notes.jsonl").read_text().splitlines()[0])
    bits = -recorded("whole", "recall_rolling")[0]["logprob"] / len(first["notes"]) / 0.693147
    assert len(outcomes) == 6
    assert outcomes["recall_choice/0"] == (1, f"choice {first['answer']}", 0, None)
    assert outcomes["recall_generate/0"] == (1, " " + first["choices"][first["answer"]], 5, "stop")
    assert outcomes["recall_rolling/0"][0] == pytest.approx(-bits, abs=1e-3)


def test_the_suite_asks_only_for_what_its_journal_lacks(tmp_path):
    suite, path = suite_of(",".join(RAW), limit=2), tmp_path / "journal"
    whole = run(suite, engine("recall"), path)
    assert run(suite, llm := engine("recall"), path) == whole and llm.stats().prompt_tokens == 0
    lines = path.read_text().splitlines(keepends=True)
    path.write_text("".join(lines[:4]))
    resumed = run(suite, engine("recall"), path)
    assert [dataclasses.replace(each, score=pytest.approx(each.score, abs=1e-3)) for each in whole] == resumed
    assert len(path.read_text().splitlines()) == len(lines)


def test_a_resume_leaves_sampled_replies_as_they_were(tmp_path):
    sampled = requests(*[("Notes:", {"do_sample": True, "temperature": 1.5, "max_gen_toks": 6})] * 4)
    texts = []
    for _ in range(2):
        model = model_on(engine("recall"))
        with Journal(path := tmp_path / "journal", "cold", dict) as model.journal:
            texts.append(model.generate_until(sampled))
        path.write_text("".join(path.read_text().splitlines(keepends=True)[:3]))
    assert texts[0] == texts[1] and len(set(texts[0])) == 4


@pytest.mark.parametrize("task", RAW)
def test_the_suite_lets_no_cache_decide_where_an_input_is_cut(tmp_path, task):
    with pytest.raises(ValueError, match=r"this configuration's cache holds .* --max-model-len"):
        run(suite_of(task), engine("recall", pages=4), tmp_path / "journal")


STORE = "redis://:hun,ter2@127.0.0.1:1"
WITH_A_STORE = {"pretrained": "demo", "dtype": "float32", "hicache_storage": STORE}


@pytest.mark.parametrize("form", ["pairs", "json", "config"])
def test_the_command_shows_and_saves_no_password(launch, monkeypatch, capsys, caplog, tmp_path, form):
    caplog.set_level("DEBUG", "lm_eval")
    opened = stand_in_for_stores(monkeypatch, tmp_path / "store")
    store = STORE.replace(",", "") if form == "pairs" else STORE
    (tmp_path / "config.yaml").write_text(json.dumps({"model_args": WITH_A_STORE}))
    given = {
        "pairs": ("--model_args", f"pretrained=demo,hicache_storage={store},dtype=float32"),
        "json": ("--model_args", json.dumps(WITH_A_STORE)),
        "config": ("--config", tmp_path / "config.yaml"),
    }[form]
    launch("--model", "hybridserve", *given, "--tasks", RAW[0], "--limit", 1, "-o", tmp_path / "out")
    (saved,) = (tmp_path / "out").rglob("results_*")
    assert "ter2" not in "".join([saved.read_text(), *capsys.readouterr(), caplog.text])
    assert opened == [store] and "redis://127.0.0.1:1" in saved.read_text()


def test_from_python_no_password_is_logged_or_returned(
    only_local_tasks, sharing, monkeypatch, caplog, tmp_path
):
    from lm_eval import simple_evaluate

    import hybridserve.evals.harness.model  # noqa: F401

    caplog.set_level("DEBUG", "lm_eval")
    opened = stand_in_for_stores(monkeypatch, tmp_path / "store")
    tasks = [str(TASKS / "recall_choice.yaml")]
    results = simple_evaluate("hybridserve", dict(WITH_A_STORE), tasks, limit=1, bootstrap_iters=0)
    assert "ter2" not in repr(results) and opened == [STORE]
    with pytest.raises(ValueError, match="give them as a dict"):
        simple_evaluate("hybridserve", f"pretrained=chat,hicache_storage={STORE.replace(',', '')}", tasks)
    assert "Initializing hybridserve" in caplog.text and "ter2" not in caplog.text


def test_eval_runs_the_suite_in_every_configuration(sharing, monkeypatch, capsys, tmp_path):
    suite = "--suite", "lm-eval", "--task", "recall_choice", "--include-path", str(TASKS), "--limit", "2"
    monkeypatch.setattr(sys, "argv", ["", "eval", "demo", "--dtype", "float32", *suite, "-o", str(tmp_path)])
    with pytest.raises(SystemExit) as exit_:
        main()
    assert exit_.value.code == 0 and "cache+mtp" in capsys.readouterr().out


@pytest.fixture
def edited(tmp_path, monkeypatch):
    """A copy of the tasks, with one piece of one file replaced."""
    folder = Path(shutil.copytree(TASKS, tmp_path / TASKS.relative_to(Path.cwd())))
    monkeypatch.chdir(tmp_path)

    def edit(file, old, new):
        (folder / file).write_text((folder / file).read_text().replace(old, new))
        return folder

    return edit


@pytest.mark.parametrize(
    "change",
    [("notes.jsonl", "Notes:", "My notes:"), ("recall_choice.yaml", "metric: acc", "metric: acc_norm")],
)
def test_the_suites_identity_follows_the_data_and_the_scoring(edited, change):
    folder = edited("notes.jsonl", "", "")
    before = suite_of("recall_choice", include_path=folder).identity()
    assert suite_of("recall_choice", include_path=folder).identity() == before
    assert suite_of("recall_choice", include_path=edited(*change)).identity() != before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            ("recall_choice.yaml", "task: recall_choice", "task: recall_choices"),
            "did you mean 'recall_choices'",
        ),
        (
            ("recall_choice.yaml", "acc, aggregation: mean", "f1, aggregation: f1"),
            "no metric that scores each",
        ),
        (("recall_choice.yaml", "{{name}}", "{{nome}}"), "'nome' is undefined"),
        (("recall_choice.yaml", "metric_list", "unsafe_code: true\nmetric_list"), "runs code"),
        (("_notes.yaml", "notes.jsonl", "absent.jsonl"), "cannot load recall_choice .*absent.jsonl"),
    ],
)
def test_the_suite_refuses_a_bad_task_before_any_engine_starts(edited, only_local_tasks, change, message):
    with pytest.raises(ValueError, match=message):
        suite_of("recall_choice", include_path=edited(*change))
