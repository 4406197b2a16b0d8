# shellcheck shell=sh disable=SC2154
# Read by nginx's `configure` after `config`. Adds the rule that has Cargo build the module's code.

cat <<END >>"$NGX_MAKEFILE"

$NGX_OBJS/ngx_http_mcp_router_module$ngx_modext: $mcp_router_library

# Cargo knows best whether anything has changed.
.PHONY: $mcp_router_library
$mcp_router_library:
	NGINX_SOURCE_DIR="$PWD" NGINX_BUILD_DIR="$(cd "$NGX_OBJS" && pwd)" \\
	cargo rustc --manifest-path "$ngx_addon_dir/Cargo.toml" --locked --package nginx-mcp-router --release \\
		--no-default-features --crate-type staticlib --target-dir "$NGX_OBJS/mcp-router"

END
