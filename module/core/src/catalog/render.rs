//! Writes a merged list as JSON.

use serde_json::json;

use super::Catalog;
use super::listing::{Kind, object_schema};
use super::merged::{Merged, Parts};
use crate::bits::line_break;
use crate::json::{self, Writer};
use crate::protocol::{Era, IMPLEMENTATION, meta};

/// The result's members, and what closes the message.
pub(super) fn list(catalog: &Catalog, merged: &Merged) -> Vec<u8> {
    let parts = &merged.parts;
    let mut json = String::with_capacity(parts.lists.iter().flatten().flatten().map(|list| list.size).sum());
    json.extend(["\"", parts.kind.member(), "\":["]);
    if parts.kind == Kind::Tools {
        write_declared(&mut json, catalog, parts);
    }
    for entry in
        merged.entries.iter().filter(|entry| parts.kind != Kind::Tools || catalog.tool(&entry.name).is_none())
    {
        start_item(&mut json, parts.kind, &entry.name);
        entry.list.write_members(entry.item(), &mut json, parts.era, true);
        json.push('}');
    }
    json.push(']');
    write_meta(&mut json, catalog, parts);
    json.push_str("}}");

    // A line break can only be white space here, and without any the list fits in one event.
    let (mut bytes, mut from) = (json.into_bytes(), 0);
    while let Some(at) = line_break(&bytes[from..]) {
        from += at;
        bytes[from] = b' ';
    }
    bytes
}

fn write_declared(json: &mut String, catalog: &Catalog, parts: &Parts) {
    for (tool, source) in catalog.tools.iter().filter(|(tool, _)| parts.grant(&tool.scopes)) {
        let item = match parts.list(*source).map(|list| {
            list.item(&tool.original).filter(|item| list.can_offer(item)).map(|item| (list, item))
        }) {
            Some(None) => continue,
            listed => listed.flatten(),
        };
        start_item(json, Kind::Tools, &tool.name);
        if let Some(description) = &tool.description {
            json.push_str(r#","description":"#);
            json::push_quoted(json, description);
        }
        match item {
            Some((list, item)) => list.write_members(item, json, parts.era, tool.description.is_none()),
            None => json.extend([r#","inputSchema":"#, &object_schema(tool.input_schema.as_deref())]),
        }
        json.push('}');
    }
}

fn start_item(json: &mut String, kind: Kind, name: &str) {
    if !json.ends_with('[') {
        json.push(',');
    }
    Writer::open(json).text(kind.key(), name);
}

fn write_meta(json: &mut String, catalog: &Catalog, parts: &Parts) {
    let failures = catalog
        .sources
        .iter()
        .zip(&parts.lists)
        .filter_map(|(source, list)| Some((source, list.as_ref()?.as_ref().err()?)));
    let unavailable: Vec<_> = failures
        .map(|(source, absence)| json!({ "backend": source.location, "reason": absence.reason }))
        .collect();
    if unavailable.is_empty() && parts.era == Era::Session {
        return;
    }
    json.push_str(r#","_meta":"#);
    let mut writer = Writer::open(json);
    if parts.era == Era::Stateless {
        writer.member(meta::SERVER_INFO, IMPLEMENTATION);
    }
    if !unavailable.is_empty() {
        writer.member("mcp-router/unavailable", &json!(unavailable).to_string());
    }
    writer.close();
}
