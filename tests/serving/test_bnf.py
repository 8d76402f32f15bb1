import string

import pytest

import rwkv_jax as rj
from rwkv_jax.serving.axum.components import BnfGrammar
from rwkv_jax.text import open_tokenizer
from rwkv_jax.text.tokenizer import ByteTokenizer
from rwkv_jax.text.world import WorldTokenizer

WORDS = [b"ab", b"card", b'x"y', b"apple"]
TOKENIZER = WorldTokenizer("small", (b"", *(bytes([byte]) for byte in range(1, 256)), *WORDS))
STRING = r"""
<start> ::= '"' <content> '"';
<content> ::= <except!([special])> | <except!([special])><content> | '\\"' <content>
<special> ::= '\n' | '"' | "\\"
"""


def prepared(source, tokenizer=TOKENIZER):
    grammar = BnfGrammar(grammar=source)
    grammar.prepare(tokenizer, tokenizer.vocab_size)
    return grammar


@pytest.mark.parametrize(
    ("source", "good", "bad"),
    [
        ("<start>::='a'<b>|'abd'\n<b>::='bc'", ["abc", "abd"], ["ab", "abe"]),
        ("<start>::='('<start>')'|'x'", ["x", "((x))"], ["(x", "()"]),
        ("<start>::=<d>'.'\n<d>::='1'|'1'<d>\n<d>::='2'", ["1.", "1112."], ["21.", "."]),
        (r"<start>::='\xc3''\xa9\u00e9\t|<'", ["éé\t|<"], ["ee"]),
        ("<start>::=<any!><any!>'.'", ["a..", "é."], ["a.", "abc."]),
        ("<start>::='a'<b>'c'\n<b>::=''|'b'", ["ac", "abc"], ["abbc"]),
        (STRING, ['"a b"', r'"a\"b"', '"' + "long " * 600 + '"'], ['""', '"a\nb"', '"a']),
        ("<start>::=<any!>'x'|'ab'", ["ab", "ax", "bx"], ["bb"]),
        ("<start>::=<t>'END'\n<t>::=<any!>|<any!><t>", ["aEND", "aENEEND"], ["END", "aEN"]),
        ("<start>::=<c><start>|'.!'\n<c>::=<any!>|'a'", ["a" * 40 + ".!"], ["a" * 40 + "."]),
        ("<start>::=" + "|".join(f"'w{n}.'" for n in range(12_000)), ["w11999."], ["w12000."]),
    ],
    ids=range(11),
)
def test_a_translation_has_the_same_sentences(source, good, bad):
    def takes(text):
        grammar = prepared(source, ByteTokenizer())
        for token in text.encode():
            if grammar.exhausted or not grammar._now.allowed()[token]:
                return False
            grammar.record([token])
        return grammar.exhausted

    assert list(map(takes, good + bad)) == [True] * len(good) + [False] * len(bad)


@pytest.mark.parametrize(
    ("excepted", "words"), [("'ar'", [1, 0, 1, 1]), ('"\\""', [1, 1, 0, 1]), ("[run]", [0, 1, 1, 0])]
)
def test_except_bars_the_tokens_that_hold_its_strings(excepted, words):
    grammar = prepared(f"<start>::=<except!({excepted})>\n<run>::=<one>|<one><run>\n<one>::='b'|'pp'")
    assert list(grammar._now.allowed()[256:]) == words


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("<start>::='a'\n<b>::='b'+", "'\\+' on line 2"),
        ("<start>::=<missing>", "<missing>"),
        ("<other>::='a'", "<start>"),
        (r"<start>::='\xff'", "not whole UTF-8"),
        ("<start>::=<except!([x])>\n<x>::=<any!>", r"<except!\(\[x\]\)>: it holds <any!>"),
        ("<start>::=<except!([x])>\n<x>::='a'<y>\n<y>::='b'|'b'<y>", "<y> recurs"),
        ("<start>::='a'<start>", "never ends"),
        ("<start>::='a'|", "nothing in it"),
    ],
)
def test_what_cannot_be_translated_is_named(source, message):
    with pytest.raises(rj.RWKVError, match=message):
        prepared(source)


def test_a_rule_for_each_letter_is_within_the_budget_of_a_real_vocabulary():
    letters = "|".join(f"'{c}'" for c in string.ascii_letters + string.digits + "._-")
    world = open_tokenizer("world")
    grammar = prepared(f"<start>::=<w>'@'<w>'.org'\n<w>::=<c>|<c><w>\n<c>::={letters}", world)
    for token in world.encode("ann.lee@example.org"):
        assert grammar._now.allowed()[token]
        grammar.record([token])
    assert grammar.exhausted
