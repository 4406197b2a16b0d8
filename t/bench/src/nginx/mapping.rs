//! The mapping file, in the registry's format.

use std::fs;
use std::path::Path;

use anyhow::Result;
use serde_json::{Map, json};

use crate::inputs::{ALIAS_PREFIX, Inputs, SERVER_SCOPE, TOOL_SCOPE};

pub(super) fn backend_location(index: usize) -> String {
    format!("/_vs_backend_mock_{index}")
}

/// Writes `bench.json` into `folder`. Each `revision` has different content.
pub(crate) fn write(folder: &Path, inputs: &Inputs, revision: usize) -> Result<()> {
    let (mut tools, mut routes) = (Vec::new(), Map::new());
    for item in &inputs.items {
        let alias = format!("{ALIAS_PREFIX}{}", item.name);
        let route = json!({
            "backend_location": backend_location(item.backend),
            "original_name": item.name,
            "backend_version": null,
        });
        let mut tool = route.clone();
        tool["name"] = json!(alias);
        tool["description"] = json!(item.description);
        tool["inputSchema"] = item.schema.clone();
        tool["required_scopes"] = json!([TOOL_SCOPE]);
        tools.push(tool);
        routes.insert(alias, route);
    }
    let mapping = json!({
        "server_name": format!("Benchmark {revision}"),
        "required_scopes": [SERVER_SCOPE],
        "tools": tools,
        "tool_backend_map": routes,
    });
    // Renamed into place, so that the router loads each revision once and whole.
    let draft = folder.join("bench.draft");
    fs::write(&draft, serde_json::to_vec_pretty(&mapping)?)?;
    Ok(fs::rename(draft, folder.join("bench.json"))?)
}
