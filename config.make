# shellcheck shell=sh disable=SC2154
# Read by nginx's `configure` after `config`. Adds the rule that has Cargo build the module's code.

# With its sources named, the rule doesn't run again in `sudo make install`, where there is often no Cargo.
mcp_router_sources=$(find "$ngx_addon_dir/module" "$ngx_addon_dir/build.rs" "$ngx_addon_dir"/Cargo.* -type f | tr '\n' ' ')

cat <<END >>"$NGX_MAKEFILE"

$NGX_OBJS/ngx_http_mcp_router_module$ngx_modext: $mcp_router_library

$mcp_router_library: $NGX_AUTO_CONFIG_H $mcp_router_sources
	NGINX_SOURCE_DIR="$PWD" NGINX_BUILD_DIR="$(cd "$NGX_OBJS" && pwd)" \\
	cargo rustc --manifest-path "$ngx_addon_dir/Cargo.toml" --locked --package nginx-mcp-router --release \\
		--no-default-features --crate-type staticlib --target-dir "$NGX_OBJS/mcp-router"
	touch $mcp_router_library

END
