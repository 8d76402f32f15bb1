"""From the dialect of the bnf_sampler crate to llguidance's Lark."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rwkv_jax.errors import UsageError

_QUOTED = r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'"""
_TERM = re.compile(
    rf"\s*(?:<except!\((?:(?P<unless_text>{_QUOTED})|\[(?P<unless_rule>[^\]]+)\])\)>"
    rf"|<(?P<head>[^<>]+)>\s*::=|<(?P<rule>[^<>]+)>|(?P<text>{_QUOTED})|(?P<bar>\|)|;|\Z)",
    re.DOTALL,
)
_ESCAPE = re.compile(rb"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|.)", re.DOTALL)
_CONTROLS = {b"t": b"\t", b"n": b"\n", b"r": b"\r", b"0": b"\0"}
_MOST_CHARACTERS, _MOST_EXCEPTED, _MOST_EXCEPTS = 2**18, 1024, 64


class Term(NamedTuple):
    kind: str  # The name of a group in `_TERM`.
    value: str


Rules = dict[str, list[list[Term]]]


def to_lark(source: str, start: str, tokens: Sequence[bytes]) -> str:
    """`tokens` is the bytes of each id, and is empty for those that are not text.

    `<any!>` and `<except!>` match a token by its second id, which is `len(tokens)` above its own.
    """
    if len(source) > _MOST_CHARACTERS:
        raise UsageError(
            f"The grammar has {len(source):,} characters, and the limit is {_MOST_CHARACTERS:,}."
        )
    rules = _parse(source)
    names = {name: f"r{index}" for index, name in enumerate(rules)}
    token_sets: dict[Term, str] = {}
    characters: dict[str, str] = {}  # Named, since each literal would be a symbol, of which there are few.

    def spell(term: Term) -> str:
        if term.kind == "text":
            # llguidance's lexer is greedy. With one character a terminal, it never commits too early.
            return " ".join(characters.setdefault(c, f"c{len(characters)}") for c in _text(term.value))
        if term.kind == "rule" and term.value != "any!":
            return names[_defined(term.value, rules)]
        return token_sets.setdefault(term, f"t{len(token_sets)}")

    def choice(options: list[list[Term]]) -> str:
        return " | ".join(" ".join(map(spell, terms)).strip() or '""' for terms in options)

    lines = [f"start: {names[_defined(start, rules)]}"]
    for name, options in rules.items():
        # The dialect has no repetition but this, and as a loop it costs the parser nothing as it gets longer.
        loops = [terms[:-1] for terms in options if terms[-1] == Term("rule", name) and len(terms) > 1]
        ends = [terms for terms in options if terms[-1] != Term("rule", name)]
        if not ends:
            raise UsageError(f"The rule <{name}> never ends: every alternative leads back to it.")
        lines.append(f"{names[name]}: " + (f"({choice(loops)})* ({choice(ends)})" if loops else choice(ends)))
    if len(token_sets) > _MOST_EXCEPTS:
        raise UsageError(f"The grammar has more than {_MOST_EXCEPTS} different <except!> terms.")
    lines += [f"{name}: {_token_set(term, rules, tokens)}" for term, name in token_sets.items()]
    lines += [f"{name}: {json.dumps(c, ensure_ascii=False)}" for c, name in characters.items()]
    return "\n".join(lines)


def _parse(source: str) -> Rules:
    rules: Rules = {}
    options: list[list[Term]] | None = None
    at = 0
    while at < len(source):
        found = _TERM.match(source, at)
        if not found or (options is None and found.lastgroup not in ("head", None)):
            line = source.count("\n", 0, len(source) - len(source[at:].lstrip())) + 1
            raise UsageError(f"Cannot translate {source[at:].lstrip()[:30]!r} on line {line} of the grammar.")
        at, kind = found.end(), found.lastgroup
        if kind == "head":
            options = rules.setdefault(found[kind], [])
        if kind is None or options is None:
            continue
        if kind in ("head", "bar"):
            options.append([])
            continue
        terms, value = options[-1], found[kind][1:-1] if kind.endswith("text") else found[kind]
        if kind == "text" and terms and terms[-1].kind == "text":
            value = terms.pop().value + value  # A character's bytes may be spread over several terminals.
        terms.append(Term(kind, value))
    if empty := [name for name, options in rules.items() if not all(options)]:
        raise UsageError(f"The rule <{empty[0]}> has an alternative with nothing in it. Write '' for that.")
    return rules


def _defined(name: str, rules: Rules) -> str:
    if name not in rules:
        raise UsageError(f"Cannot translate <{name:.60}>: the grammar has no such rule.")
    return name


def _bytes(written: str) -> bytes:
    def unescape(found: re.Match[bytes]) -> bytes:
        if len(code := found[1]) == 1:
            return _CONTROLS.get(code, code)
        number = int(code[1:], 16)
        return bytes([number]) if len(code) == 3 else chr(number).encode(errors="surrogatepass")

    return _ESCAPE.sub(unescape, written.encode(errors="surrogatepass"))


def _text(written: str) -> str:
    try:
        return _bytes(written).decode()
    except UnicodeDecodeError:
        raise UsageError(
            f"Cannot translate the terminal {written!r:.60}: its bytes are not whole UTF-8 characters."
        ) from None


def _token_set(term: Term, rules: Rules, tokens: Sequence[bytes]) -> str:
    """Any one token that holds none of the excepted strings."""
    excepted: list[bytes] = []
    if term.kind == "unless_text":
        excepted = [_bytes(term.value)]
    elif term.kind == "unless_rule":
        excepted = _strings(_defined(term.value, rules), rules, (), {})
    barred = re.compile(b"|".join(map(re.escape, excepted)) or b"(?!)")
    fits = "0" * len(tokens) + "".join("1" if token and not barred.search(token) else "0" for token in tokens)
    if not (runs := [f"{run.start()}-{run.end() - 1}" for run in re.finditer("1+", fits)]):
        raise UsageError(f"Cannot translate <except!({term.value:.60})>: it leaves no token.")
    return f"<[{','.join(runs)}]>"


def _strings(name: str, rules: Rules, path: tuple[str, ...], known: dict[str, list[bytes]]) -> list[bytes]:
    """The strings of a rule that is excepted."""
    top = (*path, name)[0]

    def refuse(why: str) -> UsageError:
        return UsageError(f"Cannot translate <except!([{top}])>: {why}.")

    def spelled(terms: list[Term]) -> Iterator[bytes]:
        strings = [b""]
        for kind, value in terms:
            if kind not in ("text", "rule") or (kind, value) == ("rule", "any!"):
                raise refuse("it holds <any!> or another <except!>")
            endings = [_bytes(value)] if kind == "text" else _strings(value, rules, (*path, name), known)
            if len(strings) * len(endings) > _MOST_EXCEPTED:
                raise refuse(f"it has more than {_MOST_EXCEPTED} strings")
            strings = [string + ending for string in strings for ending in endings]
            if any(len(string) > _MOST_EXCEPTED for string in strings):
                raise refuse(f"it has a string of more than {_MOST_EXCEPTED} bytes")
        yield from strings

    if name in path or len(path) > 64:
        raise refuse(f"<{name}> recurs inside it")
    if name not in known:
        # A string that holds another of the excepted rule's strings bars no more tokens than that one does.
        options = [terms for terms in rules[_defined(name, rules)] if path or Term("rule", top) not in terms]
        known[name] = list({string for terms in options for string in spelled(terms)})
    if len(known[name]) > _MOST_EXCEPTED:
        raise refuse(f"it has more than {_MOST_EXCEPTED} strings")
    return known[name]
