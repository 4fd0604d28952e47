"""Who may use which route."""

import hmac
import ipaddress
from urllib.parse import urlsplit

from werkzeug.datastructures import Headers

from creche.http.errors import ApiError
from creche.http.options import ServerOptions

OPEN_ROUTES = ("/health", "/ready", "/metrics")


def check_client(headers: Headers, options: ServerOptions) -> None:
    if options.api_key and not _bears(headers, *options.api_key, options.admin_key):
        raise _unauthorized("--api-key")


def check_operator(headers: Headers, options: ServerOptions, *, on_loopback: bool) -> None:
    if options.admin_key is not None:
        if not _bears(headers, options.admin_key):
            raise _unauthorized("--admin-key")
        return
    check_client(headers, options)
    if not on_loopback:
        raise ApiError(403, "the operator routes are off: start the server with --admin-key", code="forbidden")
    # A web page can reach loopback through its visitor's browser: directly, which shows in Origin, or by
    # pointing a name of its own at 127.0.0.1, which shows in Host.
    host, origin = headers.get("Host", ""), headers.get("Origin")
    if not _names_loopback(host) or origin not in (None, f"http://{host}", f"https://{host}"):
        raise ApiError(403, "without --admin-key, a foreign Host or Origin is refused", code="forbidden")


def is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return False


def _names_loopback(host: str) -> bool:
    try:
        name = urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return False
    return "@" not in host and (name == "localhost" or is_loopback(name))


def _bears(headers: Headers, *keys: str | None) -> bool:
    scheme, _, token = headers.get("Authorization", "").partition(" ")
    offered = token.strip().encode("latin-1")  # the bytes that were sent
    matches = [hmac.compare_digest(offered, key.encode()) for key in keys if key is not None]
    return scheme.lower() == "bearer" and any(matches)


def _unauthorized(flag: str) -> ApiError:
    message = f"send the server's {flag} in the header 'Authorization: Bearer KEY'"
    return ApiError(401, message, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})
