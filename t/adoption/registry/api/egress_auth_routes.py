"""Changes a server's egress mode."""


def _egress_config_view(server: dict[str, str]) -> str:
    return server["egress_auth_mode"]


def configure_egress_auth(server: dict[str, str], mode: str) -> str:
    server["egress_auth_mode"] = mode
    return _egress_config_view(server)
