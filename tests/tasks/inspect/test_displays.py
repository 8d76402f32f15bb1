import gc
import io
import pickle
import re
import sys
from html.parser import HTMLParser

import jax
import numpy as np
import pytest
from matplotlib.figure import Figure

import rwkv_jax as rj
from rwkv_jax.text.labels import token_labels
from tests import oracle
from tests.checks import assert_equal

HOSTILE = '"><script>$x^$</script>&amp;'


class Page(HTMLParser):
    def __init__(self, thing):
        super().__init__()
        self.tags, self.hints, self.text = set(), [], ""
        self.feed(thing._repr_html_())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        assert {name for name, _ in attributes} <= {"class", "dir", "style", "title"}
        self.hints += [value for name, value in attributes if name == "title"]

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def ax():
    return Figure().subplots()


def test_text_stays_text_and_no_display_is_long(lm):
    trace = lm.trace(HOSTILE, "layers.*.output")
    scores, doc = lm.score(HOSTILE, contexts=HOSTILE), trace.snapshot
    out = rj.Generation(HOSTILE, list(HOSTILE.encode()), scores.token_logprobs[0], "length", None, doc)
    bare = rj.Generation(HOSTILE, out.tokens, out.logprobs, "length", None, None)
    noted = lm.snapshot(doc.state, metadata={"a": HOSTILE, "b": list(range(999))})
    assert all(HOSTILE in Page(thing).text for thing in (scores, doc, out, bare, noted, trace.scores))
    others = lm, lm.model, trace, lm.logit_lens(HOSTILE), rj.compare(doc, lm.trace("b").snapshot)
    for thing in (scores, doc, out, bare, noted, *others):
        page = Page(thing)
        assert page.tags <= {"b", "div", "span", "table", "td", "th", "tr"}
        assert max(len(page.text), len(repr(thing))) < 700
    assert len(repr(lm.model.layers)) < 300


@pytest.mark.parametrize("kind", ["context", "long context", "after", "choices", "no start"])
def test_hovering_shows_the_models_likeliest_tokens(lm, tensors, kind):
    context = {"long context": "so " * 21, "no start": ""}.get(kind, "so ")
    doc = lm.read(context)
    scores = {
        "after": lambda: lm.score("far", after=doc),
        "choices": lambda: lm.score_choices(context, ["far"]),
        "no start": lambda: lm.score("far", start_token=False),
    }.get(kind, lambda: lm.score("far", contexts=context))()
    opening = [0] * (kind != "no start")
    logits, _ = oracle.forward(tensors, [*opening, *f"{context}fa".encode()])
    hints = Page(scores).hints
    assert len(hints) == scores.n_tokens[0]
    for hint, row, logprob in zip(hints, logits[-len(hints) :], scores.token_logprobs[0], strict=True):
        own, *shares = (float(share) / 100 for share in re.findall(r"  ([\d.e-]+)%", hint))
        wanted = np.exp(np.sort(row)[:-6:-1] - np.logaddexp.reduce(row))
        np.testing.assert_allclose([own, *shares], [np.exp(logprob), *wanted], rtol=6e-3)  # Three figures.
        if (best := token_labels(lm.tokenizer, [row.argmax()])[0]).isalnum():
            assert hint.splitlines()[2].startswith(best)


def test_large_empty_and_split_texts(lm):
    page = Page(lm.score(["é" * 150, "", *"abcdefghij"]))
    assert "é" * 128 + "…" in page.text
    assert "And 4 more" in page.text
    assert len(page.hints) == 128 + 6
    assert "0 texts" in Page(lm.score([])).text


def test_scores_pickle_and_do_not_keep_their_model_alive(lm):
    own = rj.LanguageModel(jax.tree.map(lambda weight: jax.device_put(np.array(weight)), lm.model))
    scores = own.score("far")
    assert "Likeliest" in Page(scores).hints[0]
    del own
    gc.collect()
    assert ["Likeliest" in hint for hint in Page(scores).hints] == [False] * 3
    again = pickle.loads(pickle.dumps(scores))
    assert (again.logprob, repr(again)) == (scores.logprob, repr(scores))
    assert "3 tokens" in Page(again).text


def test_maps_show_their_numbers(lm):
    trace, other = lm.trace("far", "*.log_decay"), lm.trace("near").snapshot
    matrices = np.array([layer.wkv[0] for layer in trace.snapshot.state.layers])
    decays = np.array([x.mean(0).reshape(2, 16) for x in trace.values()])
    comparison = rj.compare(trace.snapshot, other)
    for plot, wanted in (
        (trace.snapshot.plot, np.sqrt(np.square(matrices).sum((2, 3)))),
        (trace.plot_memory, np.median(np.log(0.5) / decays, 2)),
        (comparison.plot, comparison.relative),
    ):
        assert_equal(np.asarray(plot(ax=Figure().subplots()).images[0].get_array()), wanted)


def test_loss_by_position_averages_the_texts_that_reach_it(lm, ax):
    scores = lm.score(["abc", "d"])
    (a, b, c), (d,) = scores.token_logprobs
    assert_equal(scores.plot(ax=ax, label="$x^$").lines[0].get_ydata(), -np.array([(a + d) / 2, b, c]))
    ax.figure.savefig(io.BytesIO())  # As mathematics, the label would not parse.


def test_tokens_in_plots_are_not_mathematics(lm, ax):
    trace = lm.trace("ab", ["*", "*.attention", "*.carried"], at=[0, 1, 2])
    trace.tokens[1] = "$x^$"
    trace.plot_attention(1, 0, ax=ax).figure.savefig(io.BytesIO())
    assert [label.get_text() for label in ax.get_xticklabels()] == ["<start>", "$x^$", "b"]
    with pytest.raises(rj.RWKVError, match="0 to 1"):
        trace.plot_attention(1, 2)


def test_plots_explain_what_they_lack(lm, monkeypatch):
    with pytest.raises(rj.RWKVError, match="no token was scored"):
        lm.score("").plot()
    with pytest.raises(rj.RWKVError, match="one matplotlib Axes"):
        lm.score("a").plot(ax=Figure())
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(rj.RWKVError, match=r"pip install '\.\[plots\]'"):
        lm.score("a").plot()
