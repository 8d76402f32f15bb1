"""`rwkv-jax chat`, which takes rwkv-burn's flags as well as the usual ones."""

import dataclasses
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from rwkv_jax.cli.groups import Loading, Sampling
from rwkv_jax.cli.options import After, Version
from rwkv_jax.cli.replies import tolerate_any_text
from rwkv_jax.errors import UsageError

if TYPE_CHECKING:
    from rwkv_jax.lm import LanguageModel

# Replies are always made a token at a time. These choose how a message is read.
_INFERENCE_MODES = {"parallel": "parallel", "rnn": "rnn", "sequential": "rnn", "mixed": "auto"}
_BURN_VOCABULARY = "rwkv_vocab_v20230424.txt"  # That program's default, which is built in here.
_NO_ASSISTANT = (
    "The demo model continues Victorian prose, and is no assistant. "
    "For one, name a released model, as in: rwkv-jax chat -m rwkv7-g1d-0.4b"
)


def chat(
    loading: Loading = Loading(),
    template: Annotated[
        str | None, Option(help="world, g1 (no thinking), g1-think or raven. [default: by model]")
    ] = None,
    system: Annotated[str | None, Option(help="A system message to begin with.")] = None,
    after: After = None,
    sampling: Sampling = Sampling(max_tokens=256, temperature=0.6, top_p=0.6, top_k=50),
    layers: Annotated[
        int | None, Option("-l", "--n_layer", min=1, help="An untrained model's layers. [default: 12]")
    ] = None,
    width: Annotated[int | None, Option("-d", "--d_model", min=1, help="Its width. [default: 768]")] = None,
    heads: Annotated[int | None, Option("-H", "--n_heads", min=1, help="Its heads. [default: 12]")] = None,
    vocab_size: Annotated[
        int | None, Option("-v", "--vocab_size", min=1, help="Its vocabulary. [default: 65536]")
    ] = None,
    inference_mode: Annotated[
        str, Option("--inference_mode", help="Parallel, RNN, Sequential or Mixed: other names for --mode.")
    ] = "Mixed",
    vocab_file: Annotated[
        str | None, Option("--tokenizer_vocab_file", help="Another name for --tokenizer.")
    ] = None,
    version: Version = False,
) -> None:
    r"""Talk to a model, a line a message. In the chat, \help lists the commands."""
    from rwkv_jax.text.chat import choose_template

    if loading.tokenizer is not None and vocab_file is not None:
        raise UsageError("--tokenizer and --tokenizer_vocab_file are the same option; give only one.")
    if vocab_file == _BURN_VOCABULARY and not Path(vocab_file).exists():
        vocab_file = "world"
    mode = _mode(loading.mode, inference_mode)
    loading = dataclasses.replace(loading, tokenizer=loading.tokenizer or vocab_file, mode=mode)
    if template is not None:  # A wrong name is refused before the weights are read.
        choose_template(template)

    from rwkv_jax.cli.conversation import Conversation
    from rwkv_jax.tasks.generate.settings import check_numbers

    check_numbers(vars(sampling))
    sized = any((layers, width, heads, vocab_size))
    if loading.model is None and sized:
        if loading.quantize is not None:
            raise UsageError("--quantize needs a model's weights. Name them with -m.")
        if loading.lora:
            raise UsageError("--lora needs the model that it was trained on. Name that with -m.")
        lm = _untrained(layers or 12, width or 768, heads or 12, vocab_size or 65536, loading)
    else:
        if sized:
            warnings.warn("-l, -d, -H and -v have no effect: the weights give the sizes.", stacklevel=1)
        lm = loading.load()
        if loading.model in (None, "demo"):
            warnings.warn(_NO_ASSISTANT, stacklevel=1)
    if lm.tokenizer is None:
        raise UsageError(
            f"No tokenizer is usual for {lm.model.config.vocab_size} ids. Name one with --tokenizer."
        )
    tolerate_any_text()
    start = None if after is None else lm.restore(after)
    options: dict[str, Any] = vars(sampling) | {"template": template}
    Conversation(lm, start, system, options.pop("seed"), options).run()


def _mode(mode: str, inference_mode: str) -> str:
    named = _INFERENCE_MODES.get(inference_mode.lower())
    if named is None:
        raise UsageError(
            f"There is no inference mode {inference_mode!r}; choose Parallel, RNN, Sequential or Mixed."
        )
    if "auto" not in (mode, named) and mode != named:
        raise UsageError(f"--mode {mode} and --inference_mode {inference_mode} disagree; give only one.")
    return named if mode == "auto" else mode


def _untrained(layers: int, width: int, heads: int, vocab_size: int, loading: Loading) -> "LanguageModel":
    import jax

    from rwkv_jax.lm import LanguageModel
    from rwkv_jax.model.config import Config
    from rwkv_jax.model.init import init_model

    if width % heads:
        raise UsageError(f"A width of {width} cannot be cut into {heads} heads. Make -d a multiple of -H.")
    config = Config(layers=layers, width=width, head_size=width // heads, vocab_size=vocab_size)
    warnings.warn("With no weights the model is untrained, and its replies are noise.", stacklevel=1)
    # Always the same weights, so that a saved conversation can be loaded again.
    model = init_model(config, jax.random.key(0), dtype=loading.dtype)
    return LanguageModel(model, loading.tokenizer, mode=loading.mode, mesh=loading.mesh)
