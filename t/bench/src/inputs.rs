//! The names and payloads of one job, made from the seed. The driver and the mocks share them.

use std::fmt::Write;

use fastrand::Rng;
use serde_json::{Value, json};

use crate::job::{Job, Kind, Shape};

/// What a router puts before a backend's tool name, so that every call is to an alias.
pub(crate) const ALIAS_PREFIX: &str = "team_";
pub(crate) const SERVER_SCOPE: &str = "bench/use";
pub(crate) const TOOL_SCOPE: &str = "bench/call";

pub(crate) struct Inputs {
    pub(crate) job: Job,
    pub(crate) items: Vec<Item>,
    /// A JSON value.
    pub(crate) argument: String,
    /// The inside of a JSON string, with its escapes.
    pub(crate) reply: String,
    /// A JSON object of many small values, which takes the place of `reply` in a structured result.
    pub(crate) structure: String,
    /// Brings a bearer token to the size of a usual JWT.
    pub(crate) token_padding: String,
    /// Requests are numbered from here. Nine digits occur nowhere else in a reply.
    pub(crate) first_ticket: usize,
}

/// A tool, and also the resource and the prompt of the same name.
pub(crate) struct Item {
    pub(crate) name: String,
    pub(crate) description: String,
    pub(crate) schema: Value,
    pub(crate) backend: usize,
}

impl Inputs {
    pub(crate) fn new(job: Job, seed: u64) -> Self {
        // Each part has a generator of its own, so that it doesn't depend on the others' sizes.
        let mut root = Rng::with_seed(seed);
        let [mut items, mut argument, mut reply, mut rest] = std::array::from_fn(|_| root.fork());
        let (reply, structure) = if job.structured {
            (String::new(), structure(&mut reply, job.reply_bytes))
        } else {
            (prose(&mut reply, job.reply_bytes), String::new())
        };
        Self {
            job,
            items: (0..job.items).map(|index| Item::new(&mut items, index, index % job.backends)).collect(),
            argument: match job.argument_shape {
                Shape::Prose => format!(r#""{}""#, prose(&mut argument, job.argument_bytes)),
                Shape::Escapes => format!(r#""{}""#, escapes(&mut argument, job.argument_bytes)),
                Shape::Structure => self::structure(&mut argument, job.argument_bytes),
            },
            reply,
            structure,
            token_padding: (0..800).map(|_| rest.alphanumeric()).collect(),
            first_ticket: rest.usize(100_000_000..500_000_000),
        }
    }

    /// The tool or prompt that a request is for. The backend checks that it got this one.
    pub(crate) fn item_for(&self, ticket: usize) -> &Item {
        &self.items[ticket % self.items.len()]
    }

    /// The resource that is read. Its URI is in the reply, and one reply is quicker to check than many.
    pub(crate) fn resource(&self) -> &Item {
        self.item_for(self.first_ticket)
    }
}

impl Item {
    fn new(rng: &mut Rng, index: usize, backend: usize) -> Self {
        let properties: serde_json::Map<_, _> = ["ticket", "user", "text"]
            .into_iter()
            .map(|name| (name.to_owned(), json!({"type": "string", "description": words(rng, 6)})))
            .collect();
        Self {
            name: format!("{}_{}_{index}", word(rng), word(rng)),
            description: words(rng, 20),
            schema: json!({"type": "object", "properties": properties, "required": ["ticket"]}),
            backend,
        }
    }

    pub(crate) fn uri(&self) -> String {
        format!("bench://documents/{}", self.name)
    }

    /// This item as it stands in a list. Only tools take the prefix.
    pub(crate) fn listed(&self, kind: Kind, prefix: &str) -> Value {
        let Self { name, description, schema, .. } = self;
        match kind {
            Kind::Tools => {
                json!({"name": format!("{prefix}{name}"), "description": description, "inputSchema": schema})
            }
            Kind::Resources => json!({"name": name, "description": description, "uri": self.uri()}),
            Kind::Prompts => {
                json!({"name": name, "description": description, "arguments": [{"name": "ticket"}]})
            }
        }
    }
}

fn word(rng: &mut Rng) -> String {
    (0..rng.usize(2..10)).map(|_| rng.lowercase()).collect()
}

fn words(rng: &mut Rng, count: usize) -> String {
    (0..count).map(|_| word(rng)).collect::<Vec<_>>().join(" ")
}

/// Text with line breaks, quotes and a little UTF-8: a parser can skip plain letters unrealistically fast.
fn prose(rng: &mut Rng, bytes: usize) -> String {
    let mut text = String::with_capacity(bytes + 16);
    while text.len() < bytes {
        text.extend((0..rng.usize(2..10)).map(|_| rng.lowercase()));
        text.push_str(match rng.u8(..48) {
            0..4 => r"\n",
            4 => r#"\""#,
            5 => "é ",
            _ => " ",
        });
    }
    text
}

fn escapes(rng: &mut Rng, bytes: usize) -> String {
    (0..bytes / 6).map(|_| format!(r"\u{:04x}", rng.u16(0x4e00..0xa000))).collect()
}

fn structure(rng: &mut Rng, bytes: usize) -> String {
    let mut list = String::new();
    while list.len() < bytes {
        let (key, title, open, label) = (rng.u16(..), words(rng, 4), rng.bool(), word(rng));
        let _ = write!(list, r#"{{"key":{key},"title":"{title}","open":{open},"labels":["{label}"]}},"#);
    }
    format!(r#"{{"records":[{}]}}"#, list.trim_end_matches(','))
}
