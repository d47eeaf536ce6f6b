"""Tells this machine's own addresses from those that other machines can reach."""


def is_loopback(host: str) -> bool:
    """Tells whether only this machine can reach the host."""
    return host in ("localhost", "::1") or host.startswith("127.")
