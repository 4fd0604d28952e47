"""The server's options, beside the engine's."""

import attrs

from creche.engine import checks
from creche.engine.options import OptionGroup, option

SECONDS = checks.number(0, above=True)


@attrs.frozen(kw_only=True)
class ServerOptions(OptionGroup):
    host: str = option("127.0.0.1", checks.text(256), "The address to listen on.")
    port: int = option(8000, checks.integer(0, 65535), "The port to listen on. 0 takes a free one.")
    served_model_name: str | None = option(
        None, checks.text(1024), "The name that clients use for the model. By default, MODEL as given."
    )
    api_key: str | None = option(
        None,
        checks.SECRET,
        "The bearer token for every route but /health, /ready and /metrics.",
        env="VLLM_API_KEY",
    )
    admin_key: str | None = option(
        None,
        checks.SECRET,
        "The bearer token for /status and the operator routes. Without one they work on loopback only.",
        env="CRECHE_ADMIN_KEY",
    )
    ssl_certfile: str | None = option(None, checks.text(4096), "Serve TLS with this PEM certificate chain.")
    ssl_keyfile: str | None = option(None, checks.text(4096), "Its private key, if that is in another file.")
    shutdown_timeout: float = option(
        25.0, checks.number(0), "Seconds that running requests get to finish after SIGTERM or SIGINT."
    )
    max_body_bytes: int = option(16 << 20, checks.integer(1024), "The largest request body.")
    read_timeout: float = option(
        75.0, SECONDS, "Seconds that a client gets to send a request's head, and again for its body."
    )
    write_timeout: float = option(
        30.0, SECONDS, "Seconds that a client may accept no bytes before its connection is closed."
    )
