"""The scheduler's laws, with no model: a state here is the list of the ids that it has read."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from rwkv_jax.engine.request import Read, Start
from rwkv_jax.engine.scheduler import EMPTY, Scheduler
from rwkv_jax.engine.tuning import Tuning

lengths = st.integers(1, 150)
# A request's length, whether it starts from a state, how often it keeps one, and its followers' lengths.
families = st.lists(
    st.tuples(lengths, st.booleans(), st.sampled_from([0, 7, 64]), st.lists(lengths, max_size=3))
)


@settings(max_examples=150)
@given(families, st.sampled_from([1, 8]), st.sampled_from([1, 4]), st.integers(4, 9))
def test_every_request_reads_its_own_ids_from_its_own_state(families, align, lanes, slots):
    scheduler, pool = Scheduler(Tuning((16, 128), 16, lanes, slots, (1,), 1, True), align), {EMPTY: []}
    wanted, roots, kept, stops = {}, [], set(), set()

    def request(length, after, before, **options):
        made = Read(np.arange(length) + 1000 * len(wanted), after, **options)
        wanted[made] = before + made.ids.tolist()
        return made

    for length, has_start, every, followers in families:
        before, keep_at = [-len(wanted)] * has_start, range(every, length + 1, every) if every else ()
        roots.append(root := request(length, Start(before) if has_start else None, before, keep_at=keep_at))
        stops |= {(root, at) for at in keep_at}
        for each in followers:
            request(each, root, wanted[root])

    waiting = iter(roots)
    while step := scheduler.next_step(lambda: next(waiting, None)):
        assert sum(-(-(s.end - s.begin) // align) * align for s in step.segments) <= step.size
        pool |= {slot: start.state for start, slot in step.loads.items()}
        for request_, begin, end, source, target, is_kept in step.segments:
            assert target != EMPTY
            assert target not in [other.source for other in step.segments if other.request is not request_]
            pool[target] = pool[source] + request_.ids[begin:end].tolist()
            assert pool[target] == wanted[request_][: len(wanted[request_]) - len(request_.ids) + end]
            kept |= {(request_, end)} if is_kept else set()
            if end == len(request_.ids):
                scheduler.hold(request_, len(request_.followers))
                scheduler.running.extendleft(request_.followers)
    assert all(each.sent == len(each.ids) for each in wanted)
    assert kept == stops and not scheduler.slots


def test_a_request_whose_followers_have_left_gives_back_its_slot():
    scheduler = Scheduler(Tuning((16,), 16, 1, 4, (1,), 1, True))
    scheduler.running.append(request := Read(np.arange(99)))
    assert scheduler.next_step(lambda: None) and scheduler.slots
    Read(np.arange(3), request).cancelled = True
    assert scheduler.next_step(lambda: None) is None and not scheduler.slots
