"""What `info` says of a machine other than this one."""

import jax
import pytest

import rwkv_jax as rj
from rwkv_jax.cli import info
from rwkv_jax.model.model import outline


def described(capsys, *arguments, **options):
    info.info(*arguments, **options)
    return dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())


def test_a_gpu_that_jax_does_not_use_is_named(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(info, "_NVIDIA_DRIVER", tmp_path / "nvidiactl")
    with jax.default_device("cpu"):
        assert "unused" not in described(capsys)
        (tmp_path / "nvidiactl").touch()
        assert "pip install 'rwkv-jax[cuda]'" in described(capsys)["unused"]


def test_why_the_fused_kernels_cannot_run(checkpoint, capsys):
    assert described(capsys, checkpoint, dtype="float32")["fused"].startswith("no (the")
    assert "mode rnn" in described(capsys, checkpoint, mode="rnn")["fused"]


@pytest.mark.usefixtures("kernel")
def test_the_fused_kernels_are_judged_without_the_weights():
    def verdict(width=256, dtype="bfloat16"):
        empty = outline(rj.Config(layers=2, width=width, vocab_size=256), jax.numpy.dtype(dtype))
        return info._fusing(empty, "auto")

    assert verdict() == "yes"
    assert "multiples of 256" in verdict(width=128)
    assert "needs bfloat16" in verdict(dtype="float32")
