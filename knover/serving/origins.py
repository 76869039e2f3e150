"""Which Host and Origin headers are accepted.

Any web page can make a browser send requests to loopback, where a server without a key would obey them. Such a request
has the page's Origin or, if the page's own name is made to point to loopback (DNS rebinding), the page's Host.
"""

import ipaddress
import re
from collections.abc import Callable
from fnmatch import fnmatchcase

from knover.common.errors import UserError, excerpt
from knover.serving.errors import APIError
from knover.serving.options import ServerOptions

_NAME = r"[a-z0-9_.-]+|\[[0-9a-f:.]+\]"
_HOST_HEADER = re.compile(rf"({_NAME})(:\d+)?")
_ALLOWED_HOST = re.compile(rf"\*|\*\.[a-z0-9_.-]+|{_NAME}")
_ORIGIN = re.compile(rf"[a-z][a-z0-9+.-]*://({_NAME})(:\d+)?")
_DEFAULT_PORT = re.compile(r"^(http://.*):80$|^(https://.*):443$")


def allowed_hosts(options: ServerOptions) -> list[str]:
    """The option as a list of patterns. Raises UserError."""
    return _entries(
        "allowed_hosts",
        options.allowed_hosts,
        lambda entry: bool(_ALLOWED_HOST.fullmatch(entry)),
        "names without a scheme or a port, such as chat.example.com, *.example.com or [fd00::1]",
    )


def allowed_origins(options: ServerOptions) -> list[str]:
    """The option as a list of origins, written as browsers send them. Raises UserError."""
    entries = _entries(
        "allowed_origins",
        options.allowed_origins,
        lambda entry: entry in ("*", "null") or bool(_ORIGIN.fullmatch(entry)),
        "origins with a scheme and no path, such as https://app.example.com or http://localhost:3000",
    )
    return [_DEFAULT_PORT.sub(r"\1\2", entry) for entry in entries]


def _entries(name: str, value: str, is_valid: Callable[[str], bool], expected: str) -> list[str]:
    entries = [entry.removesuffix("/") for entry in value.lower().replace(",", " ").split()]
    for entry in entries:
        if not is_valid(entry):
            raise UserError(f"{name}: expected {expected}, found {excerpt(entry)}.")
    return entries


class OriginPolicy:
    """A server on loopback without a key checks both headers. Any other checks those whose option is set."""

    def __init__(self, options: ServerOptions, listening_address: str) -> None:
        is_unguarded = _is_loopback(listening_address) and not options.api_key
        hosts = allowed_hosts(options)
        self.origins = allowed_origins(options)
        self._hosts = [options.host.lower(), "localhost", "*.localhost", *hosts]
        self._checks_host = (is_unguarded or bool(hosts)) and "*" not in hosts
        self._checks_origin = (is_unguarded or bool(self.origins)) and "*" not in self.origins

    def check(self, host: str | None, origin: str | None, local_address: str) -> None:
        """Raises APIError. `local_address` is the one that the client has connected to."""
        if self._checks_host and host is not None:  # a browser always sends one
            self._check_host(host.lower(), local_address)
        if self._checks_origin and origin is not None:
            self._check_origin(origin.lower(), (host or "").lower())

    def _check_host(self, host: str, local_address: str) -> None:
        match = _HOST_HEADER.fullmatch(host)
        name = match[1] if match else host
        if match and self._is_own_name(name, local_address):
            return
        message = (
            f"This server does not answer to the host {excerpt(name)}. If a proxy uses it, add it to allowed_hosts."
        )
        raise APIError(403, "host_not_allowed", message)

    def _is_own_name(self, name: str, local_address: str) -> bool:
        address = name.strip("[]")
        if _is_loopback(address) or address == local_address:
            return True
        return any(
            name == pattern or (pattern.startswith("*") and fnmatchcase(name, pattern)) for pattern in self._hosts
        )

    def _check_origin(self, origin: str, host: str) -> None:
        is_own_page = origin in (f"http://{host}", f"https://{host}")
        if not is_own_page and origin not in self.origins:
            message = (
                f"This server does not take requests from pages of {excerpt(origin)}. If that is your app, add it to "
                "allowed_origins. If it is a proxy, have it pass the Host header on, and add its name to allowed_hosts."
            )
            raise APIError(403, "origin_not_allowed", message)


def _is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return False
