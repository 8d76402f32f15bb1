"""Through the real lm-evaluation-harness, on task files that are written here."""

import functools
import importlib.util
import json
import os
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

import rwkv_jax as rj
from rwkv_jax.text.jinja import JinjaTemplate
from tests import oracle
from tests.checkpoints.pth_writer import write_pth
from tests.checks import assert_equal, tokens_in

PASSAGES = int(os.environ.get("RWKV_JAX_LAMBADA_PASSAGES", "6"))  # The reference has 200.


@pytest.fixture(scope="module")
def harness():
    if importlib.util.find_spec("lm_eval") is None:
        if os.environ.get("RWKV_JAX_REQUIRE_HARNESS"):
            pytest.fail("The harness must be tested, but lm-eval is absent.")
        pytest.skip("needs the `eval` extra")
    return importlib.import_module("rwkv_jax.integrations.harness").HarnessModel


def requests(*arguments):
    from lm_eval.api.instance import Instance

    return [Instance("loglikelihood", {}, each, index) for index, each in enumerate(arguments)]


def scored(tensors, context, ending):
    ids = [*context, *ending]
    best = oracle.forward(tensors, ids)[0].argmax(-1)[len(context) - 1 : -1]
    return np.sum(oracle.logprobs(tensors, ids)[len(context) - 1 :]), best.tolist() == list(ending)


def write_task(folder, name, rows, **settings):
    (folder / f"{name}.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    files = {"data_files": {"test": str(folder / f"{name}.jsonl")}}
    task = {"task": name, "dataset_path": "json", "dataset_kwargs": files, "test_split": "test"}
    (folder / f"{name}.yaml").write_text(json.dumps(task | settings))


@pytest.fixture
def offline(harness, tmp_path, monkeypatch):
    import datasets
    from lm_eval.tasks import TaskManager

    # Left online, it reports each use of a loader, even for a local file.
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    # Its own tasks need the network, and listing them takes twenty seconds.
    monkeypatch.setattr(
        TaskManager, "__init__", functools.partialmethod(TaskManager.__init__, include_defaults=False)
    )


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
def test_lambada_by_the_command_matches_the_official_package(offline, data, tmp_path, monkeypatch):
    import lm_eval
    import yaml
    from lm_eval.api import registry

    passages = list(map(json.loads, (data / "text/lambada_test.jsonl").read_text().splitlines()[:PASSAGES]))
    own = yaml.safe_load((Path(lm_eval.__file__).parent / "tasks/lambada/lambada_openai.yaml").read_text())
    kept = {key: own[key] for key in ("output_type", "doc_to_text", "doc_to_target", "metric_list")}
    # The harness would resample a perplexity 100,000 times for its error, which takes longer than the rest.
    kept["metric_list"][0]["aggregation"] = "mean"
    write_task(tmp_path, "last", passages, **kept)
    whole = {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"}
    write_task(tmp_path, "whole", passages, **whole)
    arguments = [
        *(
            "run",
            "--model",
            "rwkv-jax",
            "--model_args",
            f"pretrained={data / 'models/v7-tiny.pth'},dtype=float32",
        ),
        *("--tasks", "last.yaml", "whole.yaml", "--log_samples", "--output_path", "out"),
    ]
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["harness", *arguments])
    # The module runs a second time here, and a name can be taken only once.
    monkeypatch.setattr(registry, "register_model", lambda name: lambda cls: cls)
    runpy.run_module("rwkv_jax.integrations.harness", run_name="__main__")

    def samples(task):
        (path,) = tmp_path.glob(f"out/*/samples_{task}_*")
        return sorted(map(json.loads, path.read_text().split("\n")[:-1]), key=lambda row: row["doc_id"])

    wanted = np.load(data / "text/lambada_v7-tiny.npz")
    np.testing.assert_allclose(
        [row["perplexity"] for row in samples("last")], wanted["last_word_logprob"][:PASSAGES], 0, 1e-4
    )
    totals = [row["bits_per_byte"][0] for row in samples("whole")]
    np.testing.assert_allclose(totals, wanted["total_logprob"][:PASSAGES], 1e-6)


@pytest.fixture
def evaluate(harness, offline, tmp_path):
    import lm_eval
    from lm_eval.tasks import TaskManager

    def run(lm, rows, chat=False, **settings):
        write_task(tmp_path, "task", rows, **settings)
        tasks = TaskManager(include_path=tmp_path).load(["task"])
        results = lm_eval.evaluate(harness(lm), tasks, bootstrap_iters=0, apply_chat_template=chat)
        return [sample["filtered_resps"] for sample in results["samples"]["task"]]

    return run


def test_a_context_is_read_once_for_all_its_choices(evaluate, lm, tensors, steps):
    rows = [{"q": "Two and two:", "a": ["four", "5", "twenty-two"]}, {"q": "Größe?", "a": ["klein", "groß"]}]
    found = evaluate(
        lm, rows, output_type="multiple_choice", doc_to_text="q", doc_to_choice="a", doc_to_target=0
    )
    assert tokens_in(steps) == sum(len(" ".join([row["q"], *row["a"]]).encode()) for row in rows)
    assert_equal(
        found, [[scored(tensors, f"\0{r['q']}".encode(), f" {a}".encode()) for a in r["a"]] for r in rows]
    )


def test_generation_stops_where_the_task_says(evaluate, lm):
    rows = [{"q": "It was a"}, {"q": ""}, {"q": "The men of "}]
    whole = [out.text for out in lm.generate([row["q"] for row in rows], temperature=0, max_tokens=24)]
    stop = next(letter for letter in whole[0][2:] if letter.isascii())
    found = evaluate(
        lm,
        rows,
        output_type="generate_until",
        doc_to_text="{{q}}",
        doc_to_target="{{q}}",
        generation_kwargs={"until": [stop, ""], "max_gen_toks": 24, "do_sample": False},
    )
    assert found == [[text.split(stop)[0]] for text in whole]


def test_each_request_has_its_own_settings_and_samples_follow_the_seed(harness, lm):
    def run(seed):
        np.random.seed(seed)
        hot = {"do_sample": True, "temperature": 2.0, "max_new_tokens": 9, "num_beams": 1}
        asked = [("Hi", hot), ("Hi", hot), ("Hi", hot | {"top_k": 1}), ("Hi", {"max_gen_toks": 9})]
        return harness(lm).generate_until(requests(*asked))

    first, other = run(1), run(2)
    assert first == run(1)
    assert len({*first[:2], *other[:2]}) == 4
    assert first[2] == first[3] == lm.generate("Hi", temperature=0, max_tokens=9).text


@pytest.mark.parametrize("start_token", [True, False])
def test_the_boundary_is_the_harnesss(harness, tmp_path, start_token):
    tensors = oracle.random_tensors(vocab=65536)
    write_pth(tmp_path / "world.pth", tensors)
    model = harness.create_from_arg_string(
        f"pretrained={tmp_path / 'world.pth'},start_token={start_token}",
        {"device": "cuda:0", "batch_size": 1},
    )
    ids, start = model.tok_encode, [0] * start_token
    best = int(oracle.forward(tensors, [0])[0][0].argmax())
    assert ids("It is ") + ids("true") != ids("It is true")
    cases = {
        ("It is ", "true"): (start + ids("It is"), ids(" true")),
        ("", "So it is"): ([0], ids("So it is")),
        ("It is", " false"): (start + ids("It is"), ids(" false")),
        ("The wor", "ld is"): (start + ids("The wor"), ids("ld is")),  # Joined, a token would span the two.
        ("x = 1", "2"): (start + ids("x = 1"), ids("2")),
        (" ", "alone"): ([0], ids(" alone")),
        ("Nothing", ""): (start + ids("Nothing"), []),
    }
    assert_equal(model.loglikelihood(requests(*cases)), [scored(tensors, *pair) for pair in cases.values()])
    assert model._loglikelihood_tokens([(("", "best"), [0], [best])])[0][1] is True
    assert_equal(
        model.loglikelihood_rolling(requests(("So it is",), ("",))),
        [scored(tensors, [0], ids("So it is"))[0], 0],
    )
    assert model.loglikelihood([]) == model.loglikelihood_rolling([]) == model.generate_until([]) == []


@pytest.mark.parametrize("kind", ["loglikelihood", "loglikelihood_rolling", "generate_until"])
def test_an_interrupted_run_keeps_what_it_had_done(harness, lm, tmp_path, monkeypatch, kind):
    from lm_eval.api.model import CachingLM

    rest = {"loglikelihood": [" so"], "loglikelihood_rolling": [], "generate_until": [{"max_gen_toks": 3}]}
    asked = requests(*[(text, *rest[kind]) for text in ("one", "two", "three")])
    whole = getattr(harness(lm), kind)(asked)
    monkeypatch.setattr(sys.modules[harness.__module__], "_AT_ONCE", 2)
    method, sizes = "generate" if kind == "generate_until" else "score", []
    work = getattr(type(lm), method)

    def interrupted(self, texts, **options):
        sizes.append(len(texts))
        if len(sizes) == 2:
            raise KeyboardInterrupt
        return work(self, texts, **options)

    monkeypatch.setattr(type(lm), method, interrupted)
    cached = getattr(CachingLM(harness(lm), str(tmp_path / "cache.db")), kind)
    with pytest.raises(KeyboardInterrupt):
        cached(asked)
    resumed = cached(asked)
    assert sizes == [2, 1, 1]
    assert resumed == whole if method == "generate" else np.allclose(resumed, whole, atol=1e-4)


@pytest.mark.parametrize(
    ("template", "ending", "before"),
    [("world", "Assistant:", " "), ("g1", "Assistant: <think>\n</think>", "\n")],
)
def test_tasks_run_as_chats(evaluate, checkpoint, tensors, template, ending, before):
    lm = rj.load(checkpoint, dtype="float32", template=template)
    rows = [{"q": "Two and two?", "a": ["four", "5"]}]
    task = {"doc_to_text": "q", "doc_to_target": 0}
    found = evaluate(lm, rows, chat=True, output_type="multiple_choice", doc_to_choice="a", **task)
    prompt = f"\0User: Two and two?\n\n{ending}".encode()
    assert_equal(found, [[scored(tensors, prompt, f"{before}{a}".encode()) for a in rows[0]["a"]]])
    settings = {"until": [], "max_gen_toks": 9, "do_sample": False}
    task["doc_to_target"] = "q"
    found = evaluate(lm, rows, chat=True, output_type="generate_until", generation_kwargs=settings, **task)
    assert found == [
        [lm.chat([{"role": "user", "content": "Two and two?"}], max_tokens=9, temperature=0).text]
    ]


def test_a_prompt_that_only_looks_like_a_chat_is_scored_as_it_is(harness, lm):
    plain, context = harness(lm), "Human: Two and two?\n\nAssistant:"
    assert plain._encode_pair(context, "4")[1] == [*b"4"]
    assert plain.tokenizer_name and plain._encode_pair(context, "4")[1] == [*b" 4"]


def test_models_with_templates_of_their_own_share_no_cached_prompts(harness, lm):
    def name(opening):
        source = "{% for m in messages %}" + opening + "{{ m.content }}\n{% endfor %}A:"
        template = JinjaTemplate("own", (), source=source).saved
        return harness(rj.LanguageModel(lm.model, lm.tokenizer, template=template)).tokenizer_name

    assert name("Q: ") == name("Q: ") != name("User: ")


def test_mistakes_are_named(harness, lm, checkpoint, tmp_path):
    from lm_eval.api.registry import get_model

    assert get_model("rwkv-jax") is harness
    assert get_model("dummy") is not harness
    write_pth(tmp_path / "odd.pth", oracle.random_tensors(vocab=9))
    for mistake, message in [
        (lambda: harness(checkpoint, max_length=8), "no option 'max_length'"),
        (lambda: harness.create_from_arg_string(f"pretrained={checkpoint},quantize=01"), "in quotes"),
        (lambda: harness(lm, dtype="bfloat16"), "already loaded"),
        (lambda: harness(tmp_path / "odd.pth"), "no tokenizer"),
        (lambda: harness(lm).generate_until(requests(("a", {"num_beams": 4}))), "num_beams=4"),
    ]:
        with pytest.raises(rj.RWKVError, match=message):
            mistake()


def test_a_missing_harness_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "lm_eval.models", None)
    monkeypatch.delitem(sys.modules, "rwkv_jax.integrations.harness", raising=False)
    with pytest.raises(rj.RWKVError, match=r"pip install '\.\[eval\]'"):
        importlib.import_module("rwkv_jax.integrations.harness")
