"""Running the application on uvicorn, from the first bind to a clean end."""

import asyncio
import contextlib
import functools
import gc
import signal
import socket
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import uvicorn

from rwkv_jax.errors import UsageError
from rwkv_jax.serving.app import make_app
from rwkv_jax.serving.config import MB, ServeConfig, ServerTable
from rwkv_jax.serving.guard import is_loopback
from rwkv_jax.serving.loading import load_served
from rwkv_jax.serving.refusals import Broken, Refusal, Stopping, as_refusal
from rwkv_jax.serving.service import Service
from rwkv_jax.serving.warming import warm_up

_GRACE_SECONDS = 10
# The engine needs the interpreter back hundreds of times for a short request, and each time it waits this
# long for a thread that is writing a large reply. Python's default is 5 ms.
_SWITCH_SECONDS = 1e-4


class Server(uvicorn.Server):
    """If it `owns_process`, it sets the interpreter's threads and garbage collector for short waits."""

    def __init__(
        self, service: Service, listener: socket.socket, say: Callable[[str], None], owns_process: bool
    ) -> None:
        settings = uvicorn.Config(
            make_app(service),
            lifespan="off",
            log_config=None,  # Its own would close every log handler that the process has.
            log_level="warning",
            access_log=False,  # A WebSocket's address may hold the key.
            timeout_graceful_shutdown=_GRACE_SECONDS,
            # Up to this, a frame that is too large gets an error frame and the connection stays.
            ws_max_size=int(max(4 * service.limits.max_body_mb, 16) * MB),
        )
        super().__init__(settings)
        self._service, self._listener, self._owns_process = service, listener, owns_process
        host, port = listener.getsockname()[:2]
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        self._say, self._warming = say, list[asyncio.Task[None]]()
        self.settled = threading.Event()  # The warm-up has ended, well or not.
        self.failure: Refusal = Broken()  # Why it is not warm, if it is not.

    def run_to_end(self) -> None:
        usual = sys.getswitchinterval()
        try:
            if self._owns_process:
                sys.setswitchinterval(_SWITCH_SECONDS)
            self.run([self._listener])
        finally:
            if self._owns_process:
                sys.setswitchinterval(usual)
            self.settled.set()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._service.start()
        self._say(f"Serving {self._service.name} at {self.url}")
        self._warming.append(asyncio.create_task(self._warm_up()))

    async def _warm_up(self) -> None:
        service = self._service
        self._say("Compiling. Until that is done, a request may wait for it.")
        try:
            await warm_up(service)
            if self._owns_process:
                # Each full collection would stop every request while it walks all that JAX has traced.
                gc.collect()
                gc.freeze()
            self._say(
                f"Ready for {service.dispatcher.slots} texts at once, and {service.states.limit:,} states."
            )
        except Stopping:
            pass
        except Exception as error:
            self.failure = as_refusal(error)
            self._say(f"The warm-up failed, so requests may fail too. {self.failure}")
        self.settled.set()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # Running texts get an error at once, so that only dumps that are being written are waited for.
        await asyncio.to_thread(self._service.dispatcher.close)
        await asyncio.sleep(0.1)
        await super().shutdown(sockets)
        for states in (self._service.states, self._service.responses):
            await asyncio.to_thread(states.close)


def bind(settings: ServerTable) -> socket.socket:
    """It listens only once the model is loaded, so until then a client is refused and does not hang."""
    listener = socket.socket(
        socket.AF_INET6 if ":" in settings.host else socket.AF_INET, proto=socket.IPPROTO_TCP
    )
    if sys.platform != "win32":
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((settings.host, settings.port))
    except OSError as error:
        listener.close()
        raise UsageError(
            f"Cannot listen on {settings.host}, port {settings.port}: {error.strerror}. "
            "Choose another with --host or --port."
        ) from None
    return listener


@contextlib.contextmanager
def in_background(service: Service, *, owns_process: bool = False) -> Iterator[str]:
    """Serve from another thread, and give the address once it is warm."""
    with bind(service.limits) as listener, ThreadPoolExecutor(1) as thread:
        server = Server(service, listener, lambda news: None, owns_process)
        run = thread.submit(server.run_to_end)
        try:
            server.settled.wait()
            if not service.warm:
                raise server.failure
            yield server.url
        finally:
            server.should_exit = True
            run.result()


def serve(config: ServeConfig) -> None:
    """Until SIGTERM or Ctrl-C. The port is taken first, since a model may take minutes to load."""
    # uvicorn sends the signal on to these once it has stopped.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: sys.exit(0))
    with bind(config.server) as listener:
        if config.server.api_key is None and not is_loopback(listener.getsockname()[0]):
            warnings.warn("There is no API key, so anyone who can reach this port can use it.", stacklevel=1)
        say = functools.partial(print, file=sys.stderr, flush=True)
        Server(Service(load_served(config), config), listener, say, owns_process=True).run_to_end()
