# shellcheck shell=bash
# What the scripts share: Debian packages, and each nginx that the module is built for.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
target=${CARGO_TARGET_DIR:-$root/target}
module_file=ngx_http_mcp_router_module.so
# The release of nginx-src that ngx vendors.
vendored_release=1.28.5

say() {
    echo "==> $*" >&2
}

# Runs a noisy command, and shows its output only if it fails.
quietly() {
    local output
    output=$("$@" 2>&1) || {
        echo "$output" >&2
        return 1
    }
}

need_packages() {
    local package missing=() sudo=()
    for package in "$@"; do
        [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || missing+=("$package")
    done
    [[ ${#missing[@]} -gt 0 ]] || return 0
    [[ $EUID -eq 0 ]] || sudo=(sudo)
    say "Installing Debian packages: ${missing[*]}"
    quietly "${sudo[@]}" apt-get update
    quietly "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends "${missing[@]}"
}

need_cargo_tool() {
    export PATH=$PATH:$target/tools/bin
    command -v "$1" >/dev/null && return
    say "Installing $1 into $target/tools"
    cargo install --quiet --locked --debug --root "$target/tools" "$1@$2"
}

# Sets NGINX_BINARY and NGINX_BUILD_DIR for one of:
#   installed             The system's nginx
#   debian-12, debian-13  That release's nginx, unpacked under target/
#   vendored              The nginx in the nginx-src crate
#   sanitized             The same, with AddressSanitizer
use_nginx() {
    local dir=$target/nginx/$1
    need_packages build-essential libclang-dev libpcre2-dev libssl-dev zlib1g-dev
    case $1 in
    installed)
        need_packages nginx nginx-dev
        NGINX_BINARY=/usr/sbin/nginx
        configure_headers /usr/share/nginx/src "$dir" "$(dpkg-query -W -f '${Version}' nginx-dev)"
        ;;
    debian-12 | debian-13)
        unpack_debian "$([[ $1 == debian-12 ]] && echo bookworm || echo trixie)" "$dir/packages"
        NGINX_BINARY=$dir/packages/root/usr/sbin/nginx
        configure_headers "$dir/packages/root/usr/share/nginx/src" "$dir" "$1"
        ;;
    vendored)
        build_vendored "$dir"
        ;;
    sanitized)
        # NGX_DEBUG_PALLOC makes each allocation from a pool one of its own, which the sanitizer can see.
        build_vendored "$dir" --with-ld-opt=-fsanitize=address \
            --with-cc-opt='-fsanitize=address -fno-omit-frame-pointer -DNGX_DEBUG_PALLOC=1'
        ;;
    *)
        echo "unknown nginx '$1': use installed, debian-12, debian-13, vendored or sanitized" >&2
        return 2
        ;;
    esac
    export NGINX_BINARY NGINX_BUILD_DIR=$dir/source/objs
}

# Debian ships nginx's headers with the flags that it was built with. A module needs no more than `configure`.
configure_headers() {
    local headers=$1 dir=$2 version=$3
    [[ $(cat "$dir/version" 2>/dev/null) != "$version" ]] || return 0
    say "Configuring nginx's headers in $dir"
    rm -rf "$dir/source"
    mkdir -p "$dir"
    cp -r "$headers" "$dir/source"
    (
        cd "$dir/source" || exit
        # shellcheck source=/dev/null
        . ./conf_flags
        quietly ./configure "${NGX_CONF_FLAGS[@]}"
    )
    echo "$version" >"$dir/version"
}

# Uses the system's Debian mirror with a package list of its own, so that nothing is installed.
unpack_debian() {
    local suite=$1 dir=$2 mirror package
    [[ ! -d $dir/root ]] || return 0
    say "Downloading nginx from Debian $suite into $dir"
    # shellcheck disable=SC2016 # apt fills these in.
    mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' | grep -m1 '/debian/$')
    mkdir -p "$dir/lists/partial" "$dir/unpacking"
    echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror $suite main" >"$dir/sources.list"
    local apt=(apt-get -o "Dir::Etc::SourceList=$dir/sources.list" -o Dir::Etc::SourceParts=/dev/null
        -o "Dir::State::Lists=$dir/lists" -o Dir::State::Status=/dev/null -o "Dir::Cache=$dir")
    quietly "${apt[@]}" update
    (cd "$dir" && quietly "${apt[@]}" download nginx nginx-dev)
    for package in "$dir"/*.deb; do
        dpkg -x "$package" "$dir/unpacking"
    done
    mv "$dir/unpacking" "$dir/root"
}

build_vendored() {
    local dir=$1 sources
    shift
    NGINX_BINARY=$dir/source/objs/nginx
    [[ ! -x $NGINX_BINARY ]] || return 0
    say "Building the nginx of the nginx-src crate in $dir"
    # This unpacks the crate. The crate's own build code, which can download, is not needed.
    quietly cargo info "nginx-src@$vendored_release"
    rm -rf "$dir"
    mkdir -p "$dir"
    sources=("${CARGO_HOME:-$HOME/.cargo}"/registry/src/*/"nginx-src-$vendored_release"+*/nginx)
    cp -r "${sources[0]}" "$dir/source"
    (
        cd "$dir/source" || exit
        quietly sh "$(find . -maxdepth 2 -name configure)" --with-compat --with-http_auth_request_module \
            --with-http_realip_module --with-http_ssl_module --with-http_stub_status_module --with-http_v2_module "$@"
        quietly make -f objs/Makefile -j "$(nproc)" binary
    )
}

# Builds the module with a Cargo profile for the nginx of `use_nginx`, and puts it at a path.
build_module() {
    local profile=$1 destination=$2
    shift 2
    say "Building the module ($profile) for $("$NGINX_BINARY" -v 2>&1 | cut -d' ' -f3)"
    cargo build --manifest-path "$root/Cargo.toml" --locked --package nginx-mcp-router --profile "$profile" "$@"
    # A new file, so that an nginx that has the old one loaded keeps running.
    install -D -m 644 "$target/${CARGO_BUILD_TARGET:+$CARGO_BUILD_TARGET/}$profile/lib$module_file" "$destination"
}
