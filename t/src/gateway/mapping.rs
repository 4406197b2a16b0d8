//! Mapping files, as the registry writes them.

use std::fmt;

use serde_json::{Map, Value, json};

use super::Location;

/// One entry of a [`Mapping`].
#[derive(Clone)]
pub struct Tool(Value);

impl Tool {
    /// The tool `original` of the server registered at `server_path`, offered as `alias`.
    pub fn new(alias: &str, server_path: &str, original: &str) -> Self {
        Self(json!({
            "name": alias,
            "original_name": original,
            "description": "",
            "inputSchema": {"type": "object", "properties": {}},
            "backend_location": Location::name_of(server_path),
            "backend_version": null,
            "required_scopes": [],
        }))
    }

    /// Sets any member, such as `description`, `required_scopes` or `backend_version`.
    pub fn with(mut self, member: &str, value: impl Into<Value>) -> Self {
        self.0[member] = value.into();
        self
    }
}

/// It displays as the file's text.
#[derive(Clone, Default)]
pub struct Mapping {
    scopes: Vec<String>,
    tools: Vec<Tool>,
}

impl Mapping {
    pub fn new() -> Self {
        Self::default()
    }

    /// Where the mapping of the virtual server `id` is, relative to nginx.conf.
    pub fn path(id: &str) -> String {
        format!("lua/virtual_mappings/{id}.json")
    }

    pub fn tool(self, alias: &str, server_path: &str, original: &str) -> Self {
        self.entry(Tool::new(alias, server_path, original))
    }

    pub fn entry(mut self, tool: Tool) -> Self {
        self.tools.push(tool);
        self
    }

    /// The scopes that the whole virtual server needs.
    pub fn scopes(mut self, scopes: &[&str]) -> Self {
        self.scopes = scopes.iter().map(|&scope| scope.to_owned()).collect();
        self
    }

    pub fn json(&self) -> Value {
        let route = |Tool(tool): &Tool| {
            let members = ["backend_location", "original_name", "backend_version"];
            let route = members.into_iter().map(|member| (member, tool[member].clone())).collect();
            (tool["name"].as_str().unwrap_or_default().to_owned(), route)
        };
        json!({
            "server_name": "Dev tools",
            "required_scopes": self.scopes,
            "tools": self.tools.iter().map(|Tool(tool)| tool).collect::<Vec<_>>(),
            "tool_backend_map": self.tools.iter().map(route).collect::<Map<_, _>>(),
        })
    }
}

impl fmt::Display for Mapping {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#}", self.json())
    }
}
