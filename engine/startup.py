"""Starting an engine: its supervisor, and the actors under it."""

import logging
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, aclosing, asynccontextmanager
from difflib import get_close_matches
from functools import cache, partial
from typing import Any

import attrs
import trio

from creche.engine.api import Engine
from creche.engine.control.adapters import Adapters, ReadAdapter
from creche.engine.control.updates import StageWeights
from creche.engine.device.actor import DeviceActor
from creche.engine.device.protocol import DeviceLostError, OpenDevice
from creche.engine.door.door import Door
from creche.engine.door.intake import CheckGrammar
from creche.engine.door.offload import Lanes, Offload
from creche.engine.errors import InvalidRequestError, StartupError
from creche.engine.events import Admitted, Blamed, DeviceFailed, Generated, Stepped
from creche.engine.grammars.checker import Checker
from creche.engine.grammars.compiler import Vocabulary
from creche.engine.machine.resources import available_cores, available_memory_bytes, return_freed_memory
from creche.engine.memory.paging import Paging
from creche.engine.models.adapters.reading import read_adapter
from creche.engine.models.checkpoints.checkpoint import find_checkpoint
from creche.engine.models.checkpoints.hub import token_of
from creche.engine.models.checkpoints.succession import architecture_of
from creche.engine.models.config import GenerationConfig, ModelConfig
from creche.engine.options import Options
from creche.engine.pooler import Pooler
from creche.engine.processes.fleet import open_fleet
from creche.engine.processes.threads import in_thread
from creche.engine.processes.workers import LOADER_COMMAND
from creche.engine.reporting.incidents import log_incident
from creche.engine.reporting.observers import Observers
from creche.engine.reporting.stats import Stats
from creche.engine.scheduling.loop import StepLoop
from creche.engine.scheduling.replicas import Replicas
from creche.engine.scheduling.watcher import Watcher
from creche.engine.text.template import try_template
from creche.engine.text.tokenizer import HubTokenizer, Tokenizer
from creche.engine.tuning import Adapter
from creche.engine.worker.messages import Assignment
from creche.nursery import Brood, Restarts, first_error, open_plain_nursery, open_supervisor

log = logging.getLogger(__name__)

MAX_LANES = 4  # jobs at once, in each size class of the door's work and for slow grammars


@attrs.frozen
class ReplicaParts:
    prepare_device: Callable[[], Awaitable[None]]
    open_device: OpenDevice
    watcher: Watcher = attrs.Factory(Watcher)


@attrs.frozen(kw_only=True)
class Parts:
    """All that an engine needs from outside. The simulator supplies its own."""

    model: str
    vocab_size: int
    context_length: int
    defaults: GenerationConfig
    replicas: Sequence[ReplicaParts]
    load_tokenizer: Callable[[], Awaitable[Tokenizer]]
    open_offload: Callable[[Door], AbstractAsyncContextManager[Offload]]
    check_grammar: CheckGrammar
    read_adapter: ReadAdapter
    stage_weights: StageWeights
    pooler: Pooler | None = None
    description: str = ""  # of the architecture, for the fingerprint
    default_adapter: Adapter | None = None  # the model that was named is an adapter, or has one beside it
    overrides: Mapping[str, Any] = attrs.Factory(dict)  # options that the model needs, such as room for that


@asynccontextmanager
async def open_engine(model: str | os.PathLike[str], **options: Any) -> AsyncIterator[Engine]:
    """Load a model, by hub name or from a folder, and serve it until the block is left.

    The keywords are the fields of `Options`. Raises `StartupError` if the model cannot be served.
    """
    if not trio.lowlevel.in_trio_task():
        raise RuntimeError("creche.open_engine runs under trio: under asyncio, use creche.aio.open_engine")
    parsed = parse_options(options)
    async with open_parts(os.fspath(model), parsed) as parts, assemble(parts, parsed) as engine:
        yield engine


def parse_options(keywords: dict[str, Any]) -> Options:
    known = attrs.fields_dict(Options)
    for name in keywords.keys() - known.keys():
        hint = "".join(f"; did you mean {match}?" for match in get_close_matches(name, known, n=1))
        raise TypeError(f"there is no option {name}{hint}")
    return Options(**keywords)


def fit_options(options: Options, pooler: Pooler | None, context_length: int) -> Options:
    """A prompt that cannot be cut into chunks must fit in a step, and has no prefix to cache."""
    if pooler is None or not pooler.needs_whole_prompt:
        return options
    num_tokens = max(options.max_num_batched_tokens, options.max_model_len or context_length)
    return attrs.evolve(options, max_num_batched_tokens=num_tokens, enable_prefix_caching=False)


@asynccontextmanager
async def open_parts(
    model: str, options: Options, loader_command: tuple[str, ...] = LOADER_COMMAND
) -> AsyncIterator[Parts]:
    """The parts of a real model, run by worker processes."""
    checkpoint = await in_thread(find_checkpoint, model, options)
    config = checkpoint.config
    overrides = checkpoint.overrides(options)
    options = fit_options(attrs.evolve(options, **overrides), config.pooler, config.context_length)
    eos_token_ids = tuple(
        sorted({t for t in checkpoint.generation.eos_token_ids if 0 <= t < config.vocab_size})
    )
    folder = checkpoint.tokenizer_folder
    read_tokenizer = cache(
        partial(HubTokenizer, folder, options.chat_template, options.trust_remote_code, token_of(options))
    )
    if await trio.Path(folder, "tokenizer.json").is_file():
        vocabulary = await in_thread(Vocabulary.read, folder, config.vocab_size, eos_token_ids)
    else:  # transformers converts other formats, and grammars can use the result
        converted = await in_thread(lambda: read_tokenizer().to_json())
        vocabulary = Vocabulary(converted, config.vocab_size, eos_token_ids)
    num_lanes = min(max(available_cores() // 2, 1), MAX_LANES)
    # Loaders may be on other machines, and only a checkpoint's own code can send one to the hub.
    shared = options if options.trust_remote_code else attrs.evolve(options, hf_token=None)
    assignment = Assignment(config, tuple(map(str, checkpoint.files)), shared, vocabulary=vocabulary)
    async with (
        open_fleet(assignment, loader_command) as fleet,
        aclosing(Checker(vocabulary, num_lanes)) as checker,
    ):
        yield Parts(
            model=model,
            vocab_size=config.vocab_size,
            context_length=config.context_length,
            defaults=checkpoint.generation,
            replicas=[ReplicaParts(workers.prepare, workers.open_device) for workers in fleet],
            load_tokenizer=partial(in_thread, read_tokenizer),
            open_offload=partial(_open_lanes, num_lanes),
            check_grammar=checker.check,
            read_adapter=partial(_read_adapter, config, options),
            stage_weights=fleet.stage_weights,
            pooler=config.pooler,
            description=repr(architecture_of(config)),
            default_adapter=checkpoint.adapter,
            overrides=overrides,
        )


async def _read_adapter(config: ModelConfig, options: Options, source: str) -> Adapter:
    """It is kept in memory, and may take half of what is free."""

    def read() -> Adapter:
        try:
            return read_adapter(source, config, options, available_memory_bytes() // 2)
        finally:
            return_freed_memory()  # or each thread that ever reads one keeps the holes that its tensors left

    return await in_thread(read)


@asynccontextmanager
async def _open_lanes(width: int, door: Door) -> AsyncIterator[Offload]:
    async with aclosing(await in_thread(Lanes, door, width)) as lanes:
        yield lanes


async def _load_adapters(parts: Parts, options: Options) -> Adapters:
    adapters = Adapters(options, parts.read_adapter, parts.default_adapter)
    for name, source in options.adapter_sources.items():
        try:
            await adapters.load(name, source, replace=False)
        except InvalidRequestError as error:
            raise StartupError(f"--lora-modules {name}: {error}") from error
    return adapters


@asynccontextmanager
async def assemble(parts: Parts, options: Options) -> AsyncIterator[Engine]:
    options = fit_options(attrs.evolve(options, **parts.overrides), parts.pooler, parts.context_length)
    async with AsyncExitStack() as outermost, open_supervisor("engine") as supervisor:
        devices = [DeviceActor(own.prepare_device, own.open_device, options) for own in parts.replicas]
        observers = Observers()
        replicas = Replicas(options, observers.emit)

        def named(actor: str, number: int) -> str:
            return actor if len(devices) == 1 else f"{actor} of replica {number}"

        async def start_device(number: int, device: DeviceActor) -> None:
            try:
                await supervisor.start(
                    named("device", number), device.run, device.restarts, partial(replicas.reprieve, number)
                )
            except DeviceLostError as error:
                raise StartupError(f"the model could not be started: {error}") from error

        # Before the devices, so that a mistake in a name or a path shows at once.
        adapters = await _load_adapters(parts, options)

        # Start the devices and load the tokenizer together, since each takes seconds.
        with first_error():
            async with open_plain_nursery() as nursery:
                for number, device in enumerate(devices):
                    nursery.start_soon(start_device, number, device)
                tokenizer = await parts.load_tokenizer()

        wanted = options.max_model_len or parts.context_length
        paging = Paging.of(options, devices[0].info.spans)
        fits = paging.longest(min(device.info.num_blocks for device in devices), wanted)
        if fits < wanted:
            log.warning("The pool holds %d tokens, so requests are limited to that instead of %d", fits, wanted)
        door = Door(
            tokenizer,
            defaults=parts.defaults,
            vocab_size=parts.vocab_size,
            max_model_len=fits,
            limited_by_pool=fits < wanted,
            template=try_template(tokenizer, options.default_chat_template_kwargs or {}),
            caps_answers=options.generation_config not in ("auto", "vllm")
            or "max_new_tokens" in (options.override_generation_config or {}),
            max_logprobs=options.logprobs_limit,
            pooler=parts.pooler,
        )

        stats, requests = Stats(), Brood()
        observers.add(log_incident, (DeviceFailed, Blamed))
        observers.add(stats.observe, (Admitted, Stepped, Generated))
        for device, own in zip(devices, parts.replicas, strict=True):
            replicas.add(StepLoop(options, device, observers.emit, own.watcher))
        engine = Engine(
            model=parts.model,
            options=options,
            door=door,
            offload=await outermost.enter_async_context(parts.open_offload(door)),
            check_grammar=parts.check_grammar,
            supervisor=supervisor,
            replicas=replicas,
            requests=requests,
            observers=observers,
            adapters=adapters,
            stage_weights=parts.stage_weights,
            facts=repr((parts.description, tokenizer.digest, parts.defaults, door.caps_answers, wanted)),
        )
        for replica in replicas.all:
            await supervisor.start(named("step loop", replica.number), replica.loop.run)
        if len(devices) > 1:
            await supervisor.start("mover", replicas.run)
        if not options.disable_log_stats:
            await supervisor.start("stats", partial(stats.run, engine.status), Restarts(limit=5))
        await supervisor.start("requests", requests.run)
        yield engine
