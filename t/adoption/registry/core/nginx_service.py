"""Renders the locations of virtual servers and their backends."""

from dataclasses import dataclass
from typing import Any

from .config import AUTH_LOCATION


@dataclass
class VirtualServer:
    fields: dict[str, Any]

    def model_dump(self, include: set[str]) -> dict[str, Any]:
        return {name: value for name, value in self.fields.items() if name in include}


@dataclass
class Generator:
    servers: list[dict[str, Any]]
    virtual: list[VirtualServer]

    def render(self) -> str:
        return self._generate_virtual_server_blocks() + self._generate_virtual_backend_locations()

    def _generate_virtual_server_blocks(self) -> str:
        text = ""
        for vs in self.virtual:
            server_id = vs.fields["id"]
            text += f"""
    location /virtual/{server_id}/ {{
        auth_request {AUTH_LOCATION};
        auth_request_set $auth_user $upstream_http_x_user;
        auth_request_set $auth_username $upstream_http_x_username;
        auth_request_set $auth_scopes $upstream_http_x_scopes;
        rewrite_by_lua_file /etc/nginx/lua/capture_body.lua;
        content_by_lua_file /etc/nginx/lua/virtual_router.lua;
    }}"""
        return text

    def _generate_virtual_backend_locations(self) -> str:
        location_blocks: list[str] = []
        for server_info in self.servers:
            # A mapping may leave out the trailing slash of a registered path.
            backend_path = server_info["path"].rstrip("/")
            location_path = "/_vs_backend" + backend_path.replace("/", "_").replace("-", "_")
            mcp_proxy_url = server_info["url"]
            block = f"""
    location {location_path} {{
        internal;
        proxy_pass {mcp_proxy_url};
        proxy_http_version 1.1;
        proxy_set_header Authorization "";
        proxy_buffering off;
    }}"""
            location_blocks.append(block)
        return "".join(location_blocks)

    def direct_location(self, path: str, url: str) -> str:
        """Has a line that the script looks for, in a function that it must leave alone."""
        return f"location {path} {{ proxy_pass {url}; proxy_buffering off; }}"


class Scheduler:
    is_dirty = False

    def mark_dirty(self) -> None:
        self.is_dirty = True


nginx_reload_scheduler = Scheduler()
