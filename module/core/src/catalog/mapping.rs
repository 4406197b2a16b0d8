//! Reads the registry's mapping files.

use std::borrow::Cow;

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;

use super::{Catalog, CatalogError, Import, Tool};
use crate::config::Backends;
use crate::{headers, json, wait};

pub const MAX_SIZE: u64 = 32 << 20;

/// How much of a file is parsed in one turn, so that a large one never stalls a worker.
const BYTES_PER_TURN: usize = 256 * 1024;

#[derive(Debug, thiserror::Error)]
pub enum MappingError {
    #[error("it is not UTF-8 at line {0}")]
    Encoding(usize),
    #[error("{cause} at line {line}")]
    Syntax { cause: String, line: usize },
    #[error("it has no \"tools\" array")]
    NoTools,
    #[error(transparent)]
    Catalog(#[from] CatalogError),
}

#[derive(Deserialize)]
#[serde(expecting = "a tool's object")]
struct Entry<'a> {
    name: String,
    original_name: Option<String>,
    description: Option<String>,
    #[serde(borrow, rename = "inputSchema", alias = "input_schema")]
    input_schema: Option<&'a RawValue>,
    #[serde(borrow)]
    backend_location: Cow<'a, str>,
    backend_version: Option<String>,
    required_scopes: Option<Vec<String>>,
}

/// Builds a catalog. The future waits for nothing: it is pending only to give up its turn.
///
/// `tool_backend_map` repeats what `tools` says, and is not read.
pub async fn load(file: &[u8], backends: &Backends) -> Result<Catalog, MappingError> {
    let mut cursor =
        Cursor { file, at: if file.starts_with("\u{feff}".as_bytes()) { 3 } else { 0 }, turn: 0 };
    str::from_utf8(file).map_err(|error| MappingError::Encoding(cursor.line(error.valid_up_to())))?;
    let (mut catalog, mut has_tools) = (Catalog::default(), false);

    let mut more = cursor.open(b'{', b'}')?;
    while more {
        let key: String = cursor.value()?;
        cursor.expect(b':')?;
        match &*key {
            "required_scopes" => catalog.scopes.extend(cursor.value::<Option<Vec<_>>>()?.unwrap_or_default()),
            "tools" => {
                has_tools = true;
                read_tools(&mut cursor, &mut catalog, backends).await?;
            }
            _ => _ = cursor.value::<IgnoredAny>()?,
        }
        more = cursor.separator(b'}')?;
    }
    if cursor.peek().is_some() {
        return Err(cursor.error("trailing characters"));
    }
    let whole = Import { without_tools: true, ..Import::default() };
    catalog.imports = (0..catalog.sources.len()).map(|source| (whole.clone(), source)).collect();
    if has_tools { Ok(catalog) } else { Err(MappingError::NoTools) }
}

async fn read_tools(
    cursor: &mut Cursor<'_>,
    catalog: &mut Catalog,
    backends: &Backends,
) -> Result<(), MappingError> {
    if cursor.peek() == Some(b'n') {
        return cursor.value::<()>();
    }
    let mut more = cursor.open(b'[', b']')?;
    while more {
        let entry: Entry = cursor.value()?;
        let given = |text: Option<String>| text.filter(|text| !text.is_empty());
        let tool = Tool {
            original: given(entry.original_name).unwrap_or_else(|| entry.name.clone()),
            name: entry.name,
            scopes: entry.required_scopes.unwrap_or_default(),
            description: given(entry.description),
            input_schema: entry.input_schema.map(|schema| schema.get().into()),
            version: given(entry.backend_version),
        };
        if tool.version.as_ref().is_some_and(|version| !headers::is_value(version.as_bytes())) {
            return Err(cursor.error("a control character in \"backend_version\""));
        }
        catalog.add_tool(tool, &entry.backend_location, backends)?;
        more = cursor.separator(b']')?;
        if cursor.at > cursor.turn + BYTES_PER_TURN {
            cursor.turn = cursor.at;
            wait::pause().await;
        }
    }
    Ok(())
}

/// Walks the file's outer punctuation, and hands each value to serde.
struct Cursor<'a> {
    file: &'a [u8],
    at: usize,
    /// Where the current turn began.
    turn: usize,
}

impl<'a> Cursor<'a> {
    fn peek(&mut self) -> Option<u8> {
        self.at += self.file[self.at..].iter().take_while(|&&byte| json::is_space(byte)).count();
        self.file.get(self.at).copied()
    }

    fn take(&mut self, byte: u8) -> bool {
        let found = self.peek() == Some(byte);
        self.at += usize::from(found);
        found
    }

    fn expect(&mut self, byte: u8) -> Result<(), MappingError> {
        match self.take(byte) {
            true => Ok(()),
            false if self.peek().is_none() => Err(self.error("the file ends early")),
            false => Err(self.error(&format!("expected `{}`", char::from(byte)))),
        }
    }

    /// Enters an object or array, and returns whether it has anything in it.
    fn open(&mut self, open: u8, close: u8) -> Result<bool, MappingError> {
        self.expect(open).map(|()| !self.take(close))
    }

    /// Returns whether another member follows.
    fn separator(&mut self, close: u8) -> Result<bool, MappingError> {
        if self.take(close) { Ok(false) } else { self.expect(b',').map(|()| true) }
    }

    fn value<T: Deserialize<'a>>(&mut self) -> Result<T, MappingError> {
        let mut values = serde_json::Deserializer::from_slice(&self.file[self.at..]).into_iter();
        let value = values.next().ok_or_else(|| self.error("the file ends early"))?.map_err(|error| {
            // serde counts its lines from this value.
            let text = error.to_string();
            let cause = text.rsplit_once(" at line ").map_or(&*text, |(cause, _)| cause).into();
            MappingError::Syntax { cause, line: self.line(self.at) + error.line().saturating_sub(1) }
        })?;
        self.at += values.byte_offset();
        Ok(value)
    }

    fn line(&self, at: usize) -> usize {
        1 + memchr::memchr_iter(b'\n', &self.file[..at]).count()
    }

    fn error(&self, cause: &str) -> MappingError {
        MappingError::Syntax { cause: cause.into(), line: self.line(self.at) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wait::finish;

    const FILE: &str = r#"{
  "required_scopes": null,
  "tools": [
    {"name": "a", "original_name": null, "description": "", "backend_location": "/_vs_backend_one"},
    {"name": "b", "original_name": "a", "backend_location": "/_vs_backend_two", "required_scopes": ["w"]}
  ]
}"#;

    fn read(file: &str) -> Result<Catalog, String> {
        finish(load(file.as_bytes(), &Backends::new())).map_err(|error| error.to_string())
    }

    #[test]
    fn nulls_a_byte_order_mark_and_crlf_read_as_clean_input() {
        let catalog = read(&format!("\u{feff}{}\r\n", FILE.replace('\n', "\r\n"))).unwrap();
        let (tool, source) = catalog.tool("b").unwrap();
        assert_eq!((&*tool.original, &*tool.scopes[0], &*catalog.sources[*source].label), ("a", "w", "two"));
        assert_eq!(catalog.tool("a").unwrap().0.description, None);
    }

    #[test]
    fn no_part_of_a_file_passes_for_the_whole() {
        for length in 0..FILE.len() {
            assert!(read(&FILE[..length]).is_err(), "{length} bytes");
        }
    }

    #[test]
    fn an_error_names_its_cause_and_line() {
        let error = |from, to| read(&FILE.replace(from, to)).unwrap_err();
        assert_eq!(error(r#"["w"]"#, r#""w""#), r#"invalid type: string "w", expected a sequence at line 5"#);
        assert_eq!(error(r#""b""#, r#""a""#), r#"the tool name "a" is given twice, so rename one"#);
        assert_eq!(error("]\n}", "]\x0c}"), "expected `,` at line 6");
        assert_eq!(error("tools", "Tools"), r#"it has no "tools" array"#);
    }
}
