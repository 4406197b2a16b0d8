//! Working copies of the Lua router, made from the folder that `--lua` names.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};

const MAPPINGS: &str = "/etc/nginx/lua/virtual_mappings/";
const LOADER: &str = "local function _get_mapping(";
const ENTRY: &str = "_M.route()";

/// The script runs anew for each request, so the decoded mapping is kept in `package.loaded`.
const KEEP_MAPPING: &str = "
local decode_mapping = _get_mapping
_get_mapping = function(id)
    package.loaded.bench_mapping = package.loaded.bench_mapping or decode_mapping(id)
    return package.loaded.bench_mapping
end
";

/// Copies both scripts into `folder`, where the router will also look for its mapping.
pub(super) fn install(source: &Path, folder: &Path, keep_mapping: bool) -> Result<()> {
    let read = |name| {
        let path = source.join(name);
        fs::read_to_string(&path).with_context(|| format!("can't read {}", path.display()))
    };
    let router = read("virtual_router.lua")?;
    ensure!(router.contains(MAPPINGS), "virtual_router.lua doesn't read {MAPPINGS}");
    let mut router = router.replace(MAPPINGS, &format!("{}/", folder.display()));
    if keep_mapping {
        let entry = router.rfind(ENTRY).filter(|entry| router[..*entry].contains(LOADER));
        router.insert_str(
            entry.context("virtual_router.lua has no mapping loader that we know")?,
            KEEP_MAPPING,
        );
    }
    fs::write(folder.join("virtual_router.lua"), router)?;
    Ok(fs::write(folder.join("capture_body.lua"), read("capture_body.lua")?)?)
}
