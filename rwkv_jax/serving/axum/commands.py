"""The commands. One that fails, or whose client leaves, changes no state and no pipeline."""

import time
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pydantic import TypeAdapter

from rwkv_jax.errors import UsageError
from rwkv_jax.model.ids import check_ids
from rwkv_jax.model.texts import NO_IDS, Ids, as_ids
from rwkv_jax.serving.axum import messages as m
from rwkv_jax.serving.axum.components import NORMALIZERS, SAMPLERS, TERMINALS, TRANSFORMERS
from rwkv_jax.serving.axum.pipeline import Inference, Pipeline
from rwkv_jax.serving.jobs import Snapshotting
from rwkv_jax.serving.names import Key, Name, keys
from rwkv_jax.serving.refusals import Full, Missing, Taken, TooLarge
from rwkv_jax.serving.service import Service, off_loop
from rwkv_jax.snapshots.snapshot import Snapshot
from rwkv_jax.snapshots.store import SnapshotStore
from rwkv_jax.tasks.prompts import Prompt

_USUAL_TIMEOUT_MS, _MOST_PROBABILITIES = 20_000, 2**23
# The store has a folder of its own, so that axum's dumps may stay where they are.
DUMPS = "store"


class Command(NamedTuple):
    data: TypeAdapter[Any]
    touches: Callable[[Any], list[Key]]
    # Those that use the device are dropped when their client leaves. The others are carried out.
    uses_device: bool


def _command(data: Any, touches: Callable[[Any], list[Key]], uses_device: bool = False) -> Command:
    return Command(TypeAdapter(data), touches, uses_device)


COMMANDS = {
    "echo": _command(Any, lambda data: []),
    "create_state": _command(m.CreateState, lambda d: keys("state", d.id) + keys("dump", d.dump_id)),
    "copy_state": _command(m.Copy, lambda d: keys("state", d.source, d.destination)),
    "delete_state": _command(Name, lambda name: keys("state", name)),
    "update_state": _command(m.UpdateState, lambda d: keys("state", *d.states), uses_device=True),
    "dump_state": _command(m.DumpState, lambda d: keys("state", d.state_id) + keys("dump", d.dump_id)),
    "delete_dump": _command(Name, lambda name: keys("dump", name)),
    "create_pipeline": _command(m.CreatePipeline, lambda d: keys("pipeline", d.id)),
    "copy_pipeline": _command(m.Copy, lambda d: keys("pipeline", d.source, d.destination)),
    "reset_pipeline": _command(Name, lambda name: keys("pipeline", name)),
    "delete_pipeline": _command(Name, lambda name: keys("pipeline", name)),
    "modify_pipeline": _command(m.ModifyPipeline, lambda d: keys("pipeline", d.id)),
    "infer": _command(
        m.Infer, lambda d: keys("state", *d.states) + keys("pipeline", d.pipeline), uses_device=True
    ),
}


class Commands:
    """A method for each entry of `COMMANDS`."""

    def __init__(self, service: Service) -> None:
        self._service, self._states = service, service.states
        self._model = service.tokenizer, service.vocab_size
        self._dumps = SnapshotStore(Path(service.config.axum.state_dump, DUMPS))
        self.pipelines: dict[str, Pipeline] = {}

    async def run(self, name: str, data: Any) -> Any:
        if name not in COMMANDS:
            raise UsageError(f"There is no command {name!r:.60}. The commands are {', '.join(COMMANDS)}.")
        data = COMMANDS[name].data.validate_python(data)
        method: Callable[[Any], Awaitable[Any]] = getattr(self, name)
        async with self._service.locks.hold(COMMANDS[name].touches(data)):
            return await method(data)

    async def echo(self, data: Any) -> Any:
        return data

    async def create_state(self, data: m.CreateState) -> None:
        def create() -> None:
            if data.dump_id is None:
                return self._states.put(data.id, self._service.empty_state())
            self._states.put(data.id, self._service.lm.restore(self._dumps[self._dumped(data.dump_id)]))

        self._states.check_room(data.id, replace=False)
        await off_loop(create)

    async def copy_state(self, data: m.Copy) -> None:
        await off_loop(lambda: self._states.put(data.destination, self._states.get(data.source)))

    async def delete_state(self, name: str) -> None:
        await off_loop(self._states.delete, name)

    async def update_state(self, data: m.UpdateState) -> list[list[float]]:
        service = self._service
        service.dispatcher.check_room()
        if len(data.states) * len(data.probs_dist or []) > _MOST_PROBABILITIES:
            raise TooLarge(f"This asks for more than {_MOST_PROBABILITIES:,} probabilities, the limit.")
        wanted = check_ids(np.array(data.probs_dist or []), service.vocab_size)
        prompts = await off_loop(self._prompts, data.states, data.tokens, data.probs_dist is not None)
        (snapshots,) = await service.results(
            [Snapshotting(service.reader, prompts, service.dispatcher.slots)]
        )
        await off_loop(self._replace, data.states, snapshots)
        if data.probs_dist is None:
            return []
        return await off_loop(lambda: [_softmax(snapshot.logits)[wanted].tolist() for snapshot in snapshots])

    async def dump_state(self, data: m.DumpState) -> None:
        def dump() -> None:
            snapshot, limit = self._states.get(data.state_id), self._service.limits.max_dumps
            if data.dump_id not in self._dumps and len(self._dumps) >= limit:
                raise Full(f"There are {limit} dumps, which is the limit. Delete some.")
            self._dumps[data.dump_id] = snapshot

        await off_loop(dump)

    async def delete_dump(self, name: str) -> None:
        await off_loop(lambda: self._dumps.__delitem__(self._dumped(name)))

    async def create_pipeline(self, data: m.CreatePipeline) -> None:
        def create() -> Pipeline:
            pipeline = Pipeline(
                [[part.build(TRANSFORMERS, *self._model) for part in chain] for chain in data.transformers],
                data.sampler.build(SAMPLERS, *self._model),
                data.terminal.build(TERMINALS, *self._model),
                data.normalizer.build(NORMALIZERS, *self._model) if data.normalizer else None,
            )
            pipeline.check()
            if data.initial_prompt is not None:
                texts = self._encoded(data.initial_prompt, len(data.transformers))
                pipeline.record([ids.tolist() for ids in texts])
            return pipeline

        self._add(data.id, await off_loop(create))

    async def copy_pipeline(self, data: m.Copy) -> None:
        self._add(data.destination, await off_loop(self._pipeline(data.source).twin))

    async def reset_pipeline(self, name: str) -> None:
        await off_loop(self._pipeline(name).reset)

    async def delete_pipeline(self, name: str) -> None:
        self._pipeline(name)
        del self.pipelines[name]

    async def modify_pipeline(self, data: m.ModifyPipeline) -> None:
        def modified(original: Pipeline) -> Pipeline:
            pipeline = original.twin()
            for change in data.modifications:
                self._modify(pipeline, change)
                pipeline.check()
            return pipeline

        self.pipelines[data.id] = await off_loop(modified, self._pipeline(data.id))

    async def infer(self, data: m.Infer) -> dict[str, Any]:
        service, original = self._service, self._pipeline(data.pipeline)
        service.dispatcher.check_room()
        if (count := len(original.transformers)) != len(data.states):
            raise UsageError(f"The pipeline is for {count} states, and there are {len(data.states)}.")

        def prepare() -> tuple[list[Prompt], Pipeline]:
            prompts, pipeline = self._prompts(data.states, data.tokens, True), original.twin()
            pipeline.chosen(data.reset_on_exhaustion)
            try:
                pipeline.record([prompt.ids.tolist() for prompt in prompts], data.update_prompt)
            except UsageError as error:
                raise UsageError(f"{error}\nTo keep the prompt from it, turn off `update_prompt`.") from None
            if pipeline.exhausted:
                raise UsageError("The pipeline's grammar has already finished. Reset the pipeline.")
            return prompts, pipeline

        prompts, pipeline = await off_loop(prepare)
        cap = service.config.model.max_infer_tokens
        job = Inference(service.reader, prompts, pipeline, cap, data.reset_on_exhaustion)
        job.deadline = time.monotonic() + (_USUAL_TIMEOUT_MS if data.timeout is None else data.timeout) / 1000
        (inferred,) = await service.results([job])
        self.pipelines[data.pipeline] = pipeline
        await off_loop(self._replace, data.states, inferred.snapshots)
        return {
            "result": inferred.text,
            "last_token": inferred.tokens[-1],
            "prompt_tokens": job.prompt_tokens,
            "inferred_tokens": len(inferred.tokens),
            "end_reason": inferred.end_reason,
        }

    def _modify(self, pipeline: Pipeline, change: m.Modification) -> None:
        if isinstance(change, m.ReplacePart):
            if change.modification == "replace_sampler":
                pipeline.sampler = change.build(SAMPLERS, *self._model)
            else:
                pipeline.terminal = change.build(TERMINALS, *self._model)
            return
        if change.state_index >= (count := len(pipeline.transformers)):
            raise UsageError(
                f"`state_index` is {change.state_index}, and the pipeline is for {count} states."
            )
        chain = pipeline.transformers[change.state_index]
        index = min(change.transformer_index, len(chain))
        if isinstance(change, m.ReplaceTransformer):
            chain[index : index + 1] = [change.build(TRANSFORMERS, *self._model)]
        elif chain:
            del chain[min(index, len(chain) - 1)]
        else:
            raise UsageError(f"State {change.state_index} has no transformer to delete.")

    def _encoded(self, texts: str | list[m.Text], count: int) -> list[Ids]:
        if len(texts := [texts] if isinstance(texts, str) else texts) != count:
            raise UsageError(f"There are {len(texts)} prompts for {count} states; give one for each.")
        pieces = [[text] if isinstance(text, str) else text for text in texts]
        self._service.check_size([p if isinstance(p, str) else [p] for text in pieces for p in text])
        encoded = []
        for text in pieces:
            ids: list[int] = []
            for piece in text:
                ids += self._service.tokenizer.encode(piece) if isinstance(piece, str) else [piece]
            encoded.append(as_ids(ids, *self._model) if ids else NO_IDS)
        self._service.check_length(encoded)
        return encoded

    def _prompts(self, names: list[str], texts: str | list[m.Text], predicts: bool) -> list[Prompt]:
        if len(set(names)) < len(names):
            raise UsageError("A state is named twice. To use one twice, copy it.")
        if len(names) > (limit := self._service.on_device):
            raise TooLarge(f"This has {len(names)} states, and `max_batch_count` is {limit}.")
        prompts = []
        for name, ids in zip(names, self._encoded(texts, len(names)), strict=True):
            after = self._states.get(name)
            if predicts and not len(ids) and after.logits is None:
                raise UsageError(f"The state {name!r} has read nothing, so its prompt cannot be empty.")
            prompts.append(self._service.prompt(ids, after, start_token=False))  # As in axum.
        return prompts

    def _replace(self, names: Sequence[str], snapshots: Sequence[Snapshot]) -> None:
        self._states.put_all(dict(zip(names, snapshots, strict=True)), replace=True)

    def _dumped(self, name: str) -> str:
        if name not in self._dumps:
            raise Missing(f"There is no dump {name!r}.")
        return name

    def _pipeline(self, name: str) -> Pipeline:
        if name not in self.pipelines:
            raise Missing(f"There is no pipeline {name!r}.")
        return self.pipelines[name]

    def _add(self, name: str, pipeline: Pipeline) -> None:
        if name in self.pipelines:
            raise Taken(f"The pipeline {name!r} already exists. Delete it, or choose another id.")
        if len(self.pipelines) >= (limit := self._service.limits.max_pipelines):
            raise Full(f"There are {limit} pipelines, which is the limit. Delete some.")
        self.pipelines[name] = pipeline


def _softmax(logits: Any) -> np.ndarray:
    shares = np.exp((scores := np.asarray(logits, np.float64)) - scores.max())
    return shares / shares.sum()
