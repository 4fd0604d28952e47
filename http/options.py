"""The server's options, beside the engine's."""

from typing import ClassVar

import attrs

from creche.engine import checks
from creche.engine.formats.calls import FORMATS
from creche.engine.formats.chat_format import REASONING_TAGS
from creche.engine.options import OptionGroup, option

SECONDS = checks.number(0, above=True)


@attrs.frozen(kw_only=True)
class ServerOptions(OptionGroup):
    SECTIONS: ClassVar = {"host": "Server", "enable_auto_tool_choice": "Chat"}

    host: str = option("127.0.0.1", checks.text(256), "The address to listen on.")
    port: int = option(8000, checks.integer(0, 65535), "The port to listen on. 0 takes a free one.")
    served_model_name: tuple[str, ...] = option(
        (),
        checks.several(checks.text(1024), 64),
        "Names for the model; replies use the first. By default, MODEL.",
    )
    root_path: str | None = option(None, checks.text(1024), "A prefix that a proxy may leave on the routes.")
    allowed_origins: tuple[str, ...] = option(
        ("*",), checks.several(checks.text(1024), 1024), "Origins whose pages may call the API, as a JSON list."
    )
    api_key: tuple[str, ...] = option(
        (),
        attrs.evolve(checks.several(checks.SECRET, 1024), secret=True),
        "Bearer tokens for every route but /health, /ping, /ready and /metrics.",
        env="VLLM_API_KEY",
    )
    admin_key: str | None = option(
        None,
        checks.SECRET,
        "The bearer token for /status, /dashboard and the operator routes. Without one they need loopback.",
        env="CRECHE_ADMIN_KEY",
    )
    tenants: str | None = option(
        None, checks.text(4096), "A YAML file of tenants, with their keys and shares. See operations.md."
    )
    ssl_certfile: str | None = option(None, checks.text(4096), "Serve TLS with this PEM certificate chain.")
    ssl_keyfile: str | None = option(None, checks.text(4096), "Its private key, if that is in another file.")
    shutdown_timeout: float = option(
        25.0, checks.number(0), "Seconds that running requests get to finish after SIGTERM or SIGINT."
    )
    max_body_bytes: int = option(16 << 20, checks.integer(1024), "The largest request body.")
    max_buffered_bytes: int | None = option(
        None,
        checks.integer(1 << 20),
        "The memory for all requests' bodies, prompts and replies, of which one may use a quarter. By default "
        "1 GiB, or 64 times --max-body-bytes if that is more.",
    )
    max_stored_bytes: int = option(
        128 << 20, checks.integer(0), "The memory for stored responses, which `previous_response_id` refers to."
    )
    read_timeout: float = option(
        75.0, SECONDS, "Seconds that a client gets to send a request's head, and again for its body."
    )
    write_timeout: float = option(
        30.0, SECONDS, "Seconds that a client may accept no bytes before its connection is closed."
    )
    log_format: str = option("text", checks.one_of("text", "json"), "`json` logs one object a line.")
    disable_log_requests: bool = option(False, checks.BOOLEAN, "Do not log a line when a request ends.")
    otlp_traces_endpoint: str | None = option(
        None, checks.text(4096), "Send a span for each request to this OpenTelemetry collector. See tracing.md."
    )

    enable_auto_tool_choice: bool = option(True, checks.BOOLEAN, "Let the model choose whether to call tools.")
    tool_call_parser: str | None = option(
        None, checks.one_of(*FORMATS), "How the model writes calls. By default, what its chat template shows."
    )
    reasoning_parser: str | None = option(
        None,
        checks.one_of(*REASONING_TAGS, "none"),
        "How the model marks its reasoning. By default, what its chat template shows.",
    )
