"""`rwkv-jax generate` and `rwkv-jax chat`."""

import os
import pty
import signal
import subprocess
import sys

import pytest

import rwkv_jax as rj
from rwkv_jax.cli.conversation import _read_message
from tests.checks import assert_equal, numbers
from tests.cli.test_commands import INTERRUPTIBLE
from tests.snapshots.samples import ROOT

# Under the default template, the small model answers every message alike.
GREEDY = "-t", 0, "--max-tokens", 8, "--template", "g1"
OPTIONS = {"temperature": 0, "max_tokens": 8, "template": "g1"}


def user(text):
    return {"role": "user", "content": text}


def replies(result):
    return [
        part.removeprefix("Assistant: ")
        for part in result.stdout_bytes.decode().split("User: ")[1:-1]
        if part
    ]


def test_generate_prints_the_text_and_can_go_on_from_a_save(command, lm):
    wanted = lm.generate(
        "Hi", seed=5, max_tokens=30, temperature=0.9, top_p=0.8, top_k=40, presence_penalty=1
    )
    options = "-t", 0.9, "-p", 0.8, "-k", 40, "--presence-penalty=1", "--max-tokens=15"
    first = command("generate", "-", *options, "--seed=5", "--save=s", input="Hi")
    second = command("generate", *options, "--after=s")
    assert (first.stdout_bytes + second.stdout_bytes).decode() == wanted.text


def test_score_can_follow_a_snapshot(command, lm):
    lm.read("context").save("s")
    row = command("score", "-", "--after=s", input='{"text": "more"}').stdout
    assert float(row.split('"logprob": ')[1].split(",")[0]) == pytest.approx(
        lm.score("more", contexts="context").logprob[0], abs=1e-3
    )


@pytest.mark.parametrize("mode", ["Parallel", "RNN", "sequential", "MIXED"])
def test_every_inference_mode_remembers_earlier_turns_and_gives_the_same_text(command, lm, mode):
    first = lm.chat([user("One")], **OPTIONS)
    second = lm.chat([user("Two")], after=first.snapshot, **OPTIONS)
    result = command("chat", *GREEDY, "--inference_mode", mode, input="One\n\nTwo\n\\save s\n")
    assert replies(result) == [f"{first.text}\n\n", f"{second.text}\n\n"]
    assert_equal(numbers(lm.restore("s")), numbers(second.snapshot))


def test_the_defaults_are_rwkv_burns(command, lm):
    wanted = lm.chat([user("Hi")], temperature=0.6, top_p=0.6, top_k=50, max_tokens=20, seed=1)
    for flags in ([], ["--temperature=0.6", "--top_p=0.6", "--top_k=50", "--tokenizer_vocab_file=bytes"]):
        result = command("chat", *flags, "--max-tokens=20", "--seed=1", input="Hi\n")
        assert replies(result) == [f"{wanted.text}\n\n"]


def test_reset_undo_save_load_and_exit(command, lm):
    lines = r"One|\save my chat|Two|\UNDO|Two|\Reset|One|\load 'my chat'|Two|\exit|Three"
    result = command("chat", *GREEDY, input=lines.replace("|", "\n"))
    one, two, *rest = replies(result)
    assert (rest, one != two) == ([two, one, two], True)
    wanted = lm.chat([user("One")], **OPTIONS).snapshot
    assert_equal(numbers(lm.restore("my chat")), numbers(wanted))


def test_a_slip_does_not_end_the_chat(command, other_lm):
    other_lm.read("x").save("theirs")
    result = command(
        "chat", *GREEDY, input="\\undo\n\\save s\n\\load theirs\n\\load none\n\\oops\n\\save\nHi\n"
    )
    assert result.stderr.count("Error: ") == 6 and "needs a path" in result.stderr
    assert len(replies(result)) == 1


def test_a_system_message_opens_the_conversation_once(command, lm):
    options = OPTIONS | {"template": "raven"}
    first = lm.chat([{"role": "system", "content": "Be brief."}, user("One")], **options)
    second = lm.chat([user("Two")], after=first.snapshot, **options)
    command("chat", *GREEDY, "--system=Be brief.", "--template=raven", input="One\nTwo\n\\save s\n")
    assert_equal(numbers(lm.restore("s")), numbers(second.snapshot))


def test_size_flags_without_weights_give_an_untrained_model(command):
    with pytest.warns(UserWarning, match="untrained"):
        command("chat", *GREEDY, "-l", 1, "-d", 32, "-H", 4, "-v", 256, input="Hi\n\\save s\n", model=None)
    assert [layer.wkv.shape for layer in rj.Snapshot.load("s").state.layers] == [(1, 4, 8, 8)]
    for flags, message in ((["-d", 30, "-H", 4], "4 heads"), (["--inference_mode=Fast"], "Sequential")):
        with pytest.raises(rj.RWKVError, match=message):
            command("chat", *flags, model=None)


@pytest.mark.parametrize("name", ["chat", "generate"])
@pytest.mark.parametrize("option", ["--penalty-decay=2", "--temperature=inf", "--presence-penalty=inf"])
def test_impossible_settings_are_refused_before_the_model_is_looked_for(command, name, option):
    with pytest.raises(rj.RWKVError, match="must be a number"):
        command(name, option, model="absent.pth")


def test_rwkv_burns_default_vocabulary_needs_no_file(command):
    with pytest.raises(rj.RWKVError, match="tokenizer world has"):
        command("chat", "--tokenizer_vocab_file=rwkv_vocab_v20230424.txt")


def test_on_a_terminal_lines_can_be_edited_and_ctrl_c_stops_a_reply(lm, checkpoint, tmp_path):
    ours, theirs = pty.openpty()
    # A reward for repeating itself keeps the reply going until it is stopped.
    options = "-m", checkpoint, "--dtype=float32", *map(str, GREEDY), "--presence-penalty=-100"
    options += ("--max-tokens=50000",)
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    seen = b""

    def wait_for(text, beyond=0):
        nonlocal seen
        while text not in seen[: len(seen) - beyond]:
            seen += os.read(ours, 4096)
        seen = seen.partition(text)[2]

    with subprocess.Popen([*INTERRUPTIBLE, "chat", *options], **streams, cwd=tmp_path) as process:
        os.close(theirs)
        try:
            wait_for(b"User: ")
            os.write(ours, b"i\x01H\n")  # Ctrl-A goes to the start of the line.
            wait_for(b"Assistant: ", beyond=5)
            process.send_signal(signal.SIGINT)
            wait_for(b"User: ")
            os.write(ours, b"\\save s\n")
            wait_for(b"User: ")
            os.write(ours, b"\x04")
            assert process.wait(60) == 0
        finally:
            process.kill()
            os.close(ours)
    saved, options = (
        lm.restore(tmp_path / "s"),
        {"template": "g1", "temperature": 0, "presence_penalty": -100},
    )
    length = saved.n_tokens - lm.chat([user("Hi")], max_tokens=0, **options).snapshot.n_tokens
    assert 0 < length < 50000
    assert_equal(numbers(saved), numbers(lm.chat([user("Hi")], max_tokens=length, **options).snapshot))


def test_pasted_lines_are_one_message(monkeypatch):
    ours, theirs = pty.openpty()
    with open(theirs) as terminal, open(ours, "wb", buffering=0) as keyboard:  # noqa: PTH123
        monkeypatch.setattr(sys, "stdin", terminal)
        for typed in ("One\n  two\n\nthree", "Alone"):
            keyboard.write(f"{typed}\n".encode())
            assert _read_message() == typed


def test_a_thought_is_shown_before_the_answer(command, lm):
    wanted = lm.chat([user("Hi")], **OPTIONS | {"template": "g1-think"})
    result = command("chat", *GREEDY, "--template=g1-think", input="Hi\n")
    assert replies(result) == [f"<think>{wanted.reasoning_content}</think>\n\n\n"]


def test_the_example_that_reads_a_context_once(checkpoint):
    script = [sys.executable, ROOT / "examples/context_once.py", checkpoint, "--days=5"]
    assert subprocess.run(script, capture_output=True, check=True).stdout.endswith(b"The answers agree.\n")
