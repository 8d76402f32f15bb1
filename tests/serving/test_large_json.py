import json
from unittest import mock

from hypothesis import example, given
from hypothesis import strategies as st

from rwkv_jax.serving import responses

LEAVES = (
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text()
)
VALUES = st.recursive(
    LEAVES, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=20
)


@given(VALUES, st.sampled_from([1, 16, 2**13]))
@example({"data": [{"embedding": [0.5] * 9, "text": "\ud800"}] * 3}, 16)
def test_a_reply_written_in_pieces_is_the_whole_one(value, piece):
    with mock.patch.object(responses, "_PIECE", piece):
        assert responses.LargeJson(value).body == json.dumps(value, separators=(",", ":")).encode()
