"""Where the server listens, and whether it may do so without a key."""

import errno
import ipaddress
import socket

from safetune.errors import UserError

KEY_VARIABLE = "SAFETUNE_API_KEY"


def is_loopback(host: str) -> bool:
    """Whether only this machine can reach this address. No name but `localhost` is trusted."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def check_address(host: str, port: int, key: str | None) -> None:
    """Refuse a port that cannot be, and an address that others could reach with no key."""
    if not 0 <= port < 2**16:
        raise UserError(f"--port: {port} is no port. Give one from 1 to 65535, or 0 for any.")
    if not (key or is_loopback(host)):
        raise UserError(
            f"--host {host} lets other machines use the model, so it needs a key. "
            f"Set {KEY_VARIABLE}, or pass --api-key."
        )


def listen(host: str, port: int) -> socket.socket:
    """Return a listening socket. Clients that connect before the model is loaded wait in it."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise UserError(f"--port: {port} is in use. Give another, or 0 for any.") from None
        raise UserError(f"Cannot listen on {host}, port {port} ({error.strerror}).") from None


def url_of(listener: socket.socket) -> str:
    """Return what clients need as their base URL."""
    host, port, *_ = listener.getsockname()
    if ":" in host:
        host = f"[{host}]"
    return f"http://{host}:{port}/v1"
