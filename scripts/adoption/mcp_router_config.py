"""The nginx directives for nginx-mcp-router.

That project's scripts/adopt-registry added this file, and replaces it each time that it runs. Settings of
your own belong in the nginx files that it includes.
"""

import hashlib
import json
import textwrap
from collections.abc import Mapping
from typing import Any

NEXT_LINE = "\n        "
BACKEND_PREFIX = "/_vs_backend_"

# The fields of a virtual server that reach its mapping file.
MAPPED_FIELDS = {"tool_mappings", "required_scopes", "tool_scope_overrides"}


def quoted(text: str) -> str:
    """One argument of a directive, whatever `text` holds."""
    escaped = text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", " ").replace("\r", " ")
    return f'"{escaped}"'


def own_include(kind: str, name: str) -> str:
    """nginx allows a pattern to match no file, so the operator creates one only where it is needed."""
    return f"include {quoted(f'mcp-router/{kind}/{name}/*.conf')};"


def router(server_id: str, virtual_server: Any) -> str:
    """Takes the place of the Lua lines in a virtual server's location."""
    mapped = json.dumps(virtual_server.model_dump(include=MAPPED_FIELDS), sort_keys=True, default=str)
    return NEXT_LINE.join(
        [
            # The registry rewrites its mapping files only when the config's text changes.
            f"# Mapping {hashlib.sha256(mapped.encode()).hexdigest()[:16]}",
            "include mcp-router/registry.conf;",
            f"mcp_router {quoted(server_id)};",
            own_include("servers", server_id),
        ]
    )


def is_brokered(server: Mapping[str, Any]) -> bool:
    return server.get("egress_auth_mode") not in (None, "", "none")


def backend(location: str, path: str, server: Mapping[str, Any], url: str) -> str:
    """Adds to a backend's location."""
    lines = [own_include("backends", location.removeprefix(BACKEND_PREFIX))]
    if is_brokered(server):
        # The vault knows a server by its registered path. A mapping may differ in the trailing slash.
        lines.insert(0, f"mcp_egress {quoted(server.get('path') or path)} {quoted(url)};")
    return NEXT_LINE.join(lines)


def with_defaults(block: str, location: str, server: Mapping[str, Any], url: str) -> str:
    """Puts a backend's location inside one that holds its defaults.

    nginx refuses a directive that stands twice in one block, so an operator's include can only set again
    what is inherited.
    """
    lines = [
        f"location {location} {{",
        "internal;",
        "proxy_read_timeout 1h;",
        "proxy_ssl_trusted_certificate /etc/ssl/certs/ca-certificates.crt;",
        "proxy_ssl_verify_depth 5;",
    ]
    if is_brokered(server) and url.startswith("https:"):
        lines.append("proxy_ssl_verify on;")
    return "\n    " + NEXT_LINE.join(lines) + textwrap.indent(block, "    ") + "\n    }"
