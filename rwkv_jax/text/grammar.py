"""Grammars, which say at each step what tokens may come next. llguidance does the parsing."""

import contextlib
import copy
import functools
import graphlib
import json
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import numpy as np
from jaxtyping import Bool

from rwkv_jax.errors import UsageError
from rwkv_jax.text import Tokenizer
from rwkv_jax.text.grammar_trial import past_budget

T = TypeVar("T")

_MOST_CHARACTERS = 2**21
# llguidance recurses from rule to rule as it compiles, and a stack that overflows ends the process.
_STACK_PER_CHARACTER, _SPARE_STACK = 1024, 2**24
_STACK_SETTING = threading.Lock()
# With free whitespace, a weak model can write nothing else until it runs out of tokens.
JSON_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# JSON lets a number go on for ever. This many digits in a row hold any 64-bit integer or float.
_MOST_DIGITS = 20
# The parser's steps for one mask, for each id. A rule with an alternative for each letter takes about 12.
_ITEMS_AN_ID = 256
QUICK_SECONDS = 0.002  # Work for a token that takes less is not worth another thread.


SIMPLIFY = "Make it less ambiguous, or write runs of characters as patterns, such as /[a-z]+/."


class JsonLark(str):
    """A Lark grammar whose text is JSON, apart from marks around it."""


class _Number(NamedTuple):
    """Where a JSON text has got to: the digits in a row that end it, outside any string."""

    digits: int = 0
    is_in_string: bool = False
    is_escaped: bool = False

    def after(self, data: bytes) -> "_Number":
        digits, is_in_string, is_escaped = self
        for byte in data:
            digits = digits + 1 if not is_in_string and byte in b"0123456789" else 0
            is_in_string ^= byte == ord('"') and not is_escaped
            is_escaped = byte == ord("\\") and not is_escaped
        return _Number(digits, is_in_string, is_escaped)


class Grammar:
    """A place in a grammar. `push` moves it, so each sample has a copy."""

    is_empty = False  # Whether the empty text is its only sentence.

    def __init__(self, matcher: Any, spelling: "_Spelling", is_json: bool) -> None:
        self._matcher, self._spelling, self._number = matcher, spelling, _Number() if is_json else None

    @property
    def complete(self) -> bool:
        """Whether the text so far is a whole sentence."""
        return self._matcher.is_accepting()

    @property
    def finished(self) -> bool:
        """Whether nothing can follow."""
        return self._matcher.is_stopped()

    def allowed(self, end_ids: Sequence[int] = ()) -> Bool[np.ndarray, " V"]:
        """The tokens that may come next. `end_ids` are among them once the text is complete."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check("The grammar cannot go on")
        allowed = np.unpackbits(bits, count=len(self._spelling.tokens), bitorder="little").view(bool)
        allowed[self._spelling.eos_token_id] = False
        allowed[list(end_ids)] = self.complete
        if self._number and self._number.digits >= _MOST_DIGITS:
            others = allowed & ~self._spelling.begins_with_digit
            return others if others.any() else allowed
        return allowed

    def push(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check(f"The grammar does not take token {token}")
        self._number = self._number and self._number.after(self._spelling.tokens[token])

    def after(self, text: str) -> "Grammar | None":
        """A copy that has taken `text`, if it can."""
        twin, ids = self.copy(), self._spelling(text.encode())
        twin._number = self._number and self._number.after(text.encode())
        return twin if twin._matcher.try_consume_tokens(ids) == len(ids) else None

    def copy(self) -> "Grammar":
        twin = copy.copy(self)
        twin._matcher = self._matcher.deep_copy()
        return twin

    def _check(self, what: str) -> None:
        if self._matcher.is_error():
            # The rest is a dump of the parser and the whole grammar.
            reason = re.split(r"\n<state>|\n<?backtrace", self._matcher.get_error())[0]
            if "symbols.len()" in reason:
                reason = "it has more than about 65,000 symbols. Shorten it."
            elif "Too many items" in reason:
                reason = f"it has passed its budget of work for one token. {SIMPLIFY}"
            raise UsageError(f"{what}: {reason.strip():.600}")


class Timed(Grammar):
    """A server's grammar. Once taking a token proves slow, that is put off until the next mask is made."""

    def __init__(self, grammar: Grammar) -> None:
        vars(self).update(vars(grammar))
        self._is_slow, self._due = False, tuple[int, ...]()

    def allowed(self, end_ids: Sequence[int] = ()) -> Bool[np.ndarray, " V"]:
        due, self._due = self._due, ()
        for token in due:
            super().push(token)
        return super().allowed(end_ids)

    def push(self, token: int) -> None:
        if self._is_slow:
            self._due += (token,)
        else:
            began = time.thread_time()
            super().push(token)
            self._is_slow = time.thread_time() - began > QUICK_SECONDS


class Either:
    """A place in several grammars at once. One that does not take a token is left behind."""

    is_empty = False

    def __init__(self, places: list[Grammar]) -> None:
        self._places = places

    @property
    def complete(self) -> bool:
        return any(place.complete for place in self._places)

    @property
    def finished(self) -> bool:
        return all(place.finished for place in self._places)

    def allowed(self, end_ids: Sequence[int] = ()) -> Bool[np.ndarray, " V"]:
        return np.logical_or.reduce([place.allowed(end_ids) for place in self._places])

    def push(self, token: int) -> None:
        if len(self._places) > 1:
            self._places = [place for place in self._places if place._matcher.validate_tokens([token])]
        for place in self._places:
            place.push(token)


def compile_grammar(
    source: Any, tokenizer: Tokenizer | None, vocab_size: int, *, within_budget: bool = False
) -> Grammar:
    """`source` is a JSON schema as a dict, a compiled regular expression, or a grammar in Lark or GBNF.

    With `within_budget`, one that would take too much time or memory to compile is refused.
    """
    if isinstance(source, Grammar):
        return source
    if not isinstance(source, Mapping | re.Pattern | str):
        raise UsageError(
            f"`grammar` is {source!r:.40}; give a JSON schema as a dict, a compiled regular expression, "
            "or a Lark or GBNF grammar as a string."
        )
    if tokenizer is None:
        raise UsageError("A grammar describes text, so it needs a tokenizer. Name one.")
    try:
        import llguidance
    except ImportError as error:
        raise UsageError(
            "Grammars need the `grammar` extra. In a clone of rwkv-jax, run: pip install '.[grammar]'"
        ) from error

    def build(text: str) -> Any:
        if isinstance(source, Mapping):
            definition = llguidance.LLMatcher.grammar_from_json_schema(text, JSON_LAYOUT)
        elif isinstance(source, re.Pattern):
            definition = llguidance.grammar_from("regex", text)
        else:
            definition = llguidance.grammar_from("lark", _as_lark(text))
        if within_budget and (budget := _past_budget(definition, _stack_for(text))):
            raise ValueError(f"it takes more than its budget of {budget} to compile. Simplify it.")
        # The defaults stop an ambiguous grammar that runs away, but also plain lists of words or letters.
        usual = llguidance.LLParserLimits()
        limits = llguidance.LLParserLimits(
            max_items_in_row=usual.max_items_in_row + len(text) // 2,
            step_max_items=usual.step_max_items + len(text) + _ITEMS_AN_ID * vocab_size,
        )
        return llguidance.LLMatcher(
            _vocabulary(tokenizer, vocab_size)[0], definition, log_level=0, limits=limits
        )

    try:
        if len(text := _as_text(source)) > _MOST_CHARACTERS:
            raise ValueError(f"it has {len(text):,} characters, and the limit is {_MOST_CHARACTERS:,}.")
        matcher = _on_deep_stack(build, text)
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageError(f"The grammar cannot be used: {error!s:.600}") from None
    grammar = Grammar(matcher, _vocabulary(tokenizer, vocab_size)[1], isinstance(source, Mapping | JsonLark))
    grammar._check("The grammar cannot be used")
    grammar.is_empty = grammar.complete and not grammar.copy().allowed().any()
    return grammar


_past_budget = functools.lru_cache(64)(past_budget)


def _stack_for(text: str) -> int:
    return _SPARE_STACK + (_STACK_PER_CHARACTER * len(text) >> 20 << 20)


def _on_deep_stack(build: Callable[[str], T], text: str) -> T:
    """Call it on a stack that is deep enough for so long a grammar. Only the part in use takes memory."""
    with ThreadPoolExecutor(1) as thread:
        with _STACK_SETTING:
            usual = threading.stack_size(_stack_for(text))
            try:
                result = thread.submit(build, text)
            except RuntimeError as error:
                raise ValueError("there is no memory for a thread that could compile it.") from error
            finally:
                threading.stack_size(usual)
        return result.result()


def _as_text(source: Mapping[str, Any] | re.Pattern[str] | str) -> str:
    if isinstance(source, Mapping):
        return json.dumps(dict(source))
    return _with_flags(source) if isinstance(source, re.Pattern) else source


def _as_lark(text: str) -> str:
    """llguidance's translation of GBNF, which takes quadratic time unless rules follow those they use."""
    from llguidance import gbnf_to_lark as gbnf

    def uses(node: Any) -> Iterator[str]:
        if isinstance(node, gbnf.RuleRefNode):
            yield node.name
        for child in node.children():
            yield from uses(child)

    if gbnf.is_lark_syntax(text):
        return text
    try:
        rules = gbnf.GrammarParser().parse(text)
        sorter = graphlib.TopologicalSorter({name: uses(rule) for name, rule in rules.items()})
        with contextlib.suppress(graphlib.CycleError):  # Recursive rules may come in any order.
            sorter.prepare()
        ordered = {}
        while ready := sorter.get_ready():
            ordered.update({name: rules[name] for name in ready if name in rules})
            sorter.done(*ready)
        gbnf.resolve(ordered | rules)
    except Exception as error:  # The library raises the base class.
        raise ValueError(f"as GBNF, {error}") from error
    return "\n".join(["%llguidance {}", *map(str, rules.values())])


def _with_flags(pattern: re.Pattern[str]) -> str:
    letters = {re.IGNORECASE: "i", re.DOTALL: "s", re.VERBOSE: "x"}
    if pattern.flags & re.ASCII:
        raise ValueError("re.ASCII is not supported. Spell the classes out, as in [0-9].")
    flags = "".join(letter for flag, letter in letters.items() if pattern.flags & flag)
    return (f"(?{flags})" if flags else "") + pattern.pattern


@functools.lru_cache(4)
def _vocabulary(tokenizer: Tokenizer, vocab_size: int) -> tuple[Any, "_Spelling"]:
    import llguidance

    spelling = _Spelling(tokenizer, vocab_size)
    return llguidance.LLTokenizer(llguidance.TokenizerWrapper(spelling)), spelling


class _Spelling:
    """A tokenizer, in the form that llguidance asks for."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._tokenizer, self.eos_token_id = tokenizer, tokenizer.end_ids[0]
        spelled = [b"" if i in tokenizer.end_ids else tokenizer.token_bytes(i) for i in range(vocab_size)]
        self.special_token_ids = [id_ for id_, token in enumerate(spelled) if not token]
        self.tokens = [token or b"\xff<%d>" % id_ for id_, token in enumerate(spelled)]
        self._ids = {token: id_ for id_, token in enumerate(spelled) if token}
        self._longest = max(map(len, spelled))
        self.begins_with_digit = np.array([token[:1].isdigit() for token in spelled])

    def __call__(self, data: bytes) -> list[int]:
        """The tokens of text that a grammar leaves no choice about."""
        ids = self._tokenizer.encode(data.decode(errors="replace"))
        if b"".join(self.tokens[id_] for id_ in ids) == data:
            return ids
        # Some tokenizers add a space to a text, or normalise it.
        ids, at = [], 0
        while at < len(data):
            size = next((n for n in range(self._longest, 0, -1) if data[at : at + n] in self._ids), 0)
            if not size:
                break
            ids.append(self._ids[data[at : at + size]])
            at += size
        return ids
