//! Decides whether a reply is the right one.

use std::cell::RefCell;

use anyhow::{Context, Result, bail, ensure};
use memchr::memmem;
use serde_json::{Value, json};

use crate::inputs::Inputs;
use crate::job::Ask;
use crate::wire::Message;

/// Parsing every reply would leave the worker waiting for the driver. So a reply that was parsed and found
/// right becomes a pattern, and one that differs from it only in its ticket is right too.
#[derive(Default)]
pub(super) struct Checker {
    /// The bytes between the tickets.
    pattern: RefCell<Vec<Vec<u8>>>,
}

impl Checker {
    pub(super) fn check(&self, inputs: &Inputs, prefix: &str, ticket: usize, reply: &Message) -> Result<()> {
        status(reply, "200")?;
        let digits = ticket.to_string();
        if !fits(&self.pattern.borrow(), digits.as_bytes(), &reply.body) {
            verify(inputs, prefix, ticket, reply)?;
            self.pattern.replace(split(&reply.body, digits.as_bytes()));
        }
        Ok(())
    }
}

pub(super) fn status(reply: &Message, expected: &str) -> Result<()> {
    ensure!(reply.status() == expected, "status {}: {}", reply.status(), reply.excerpt());
    Ok(())
}

/// The notifications in a reply, and the result that ends it.
pub(super) fn unwrap(reply: &Message, ticket: usize) -> Result<(Vec<Value>, Value)> {
    status(reply, "200")?;
    let text = str::from_utf8(&reply.body)?;
    let messages: Result<Vec<Value>, _> = match reply.header("content-type") {
        Some(kind) if kind.starts_with("text/event-stream") => {
            let data = text.lines().filter_map(|line| line.strip_prefix("data:"));
            data.filter(|data| !data.trim().is_empty()).map(serde_json::from_str).collect()
        }
        _ => serde_json::from_str(text).map(|message| vec![message]),
    };
    let mut messages = messages.with_context(|| format!("not JSON: {}", reply.excerpt()))?;
    let mut last = messages.pop().context("an empty reply")?;
    ensure!(
        last["id"] == ticket && last["result"].is_object(),
        "no result for {ticket}: {}",
        reply.excerpt()
    );
    Ok((messages, last["result"].take()))
}

fn verify(inputs: &Inputs, prefix: &str, ticket: usize, reply: &Message) -> Result<()> {
    let (notifications, mut result) = unwrap(reply, ticket)?;
    let total = inputs.job.progress_events;
    let progress = (1..=total).map(|step| json!({"progressToken": ticket, "progress": step, "total": total}));
    ensure!(
        notifications.into_iter().map(|mut message| message["params"].take()).eq(progress),
        "the progress events are wrong: {}",
        reply.excerpt()
    );

    // A gateway may stand in for a backend that it couldn't reach, which is not the work to be timed.
    ensure!(result["_meta"]["mcp-router/unavailable"].is_null(), "a backend is missing: {}", result["_meta"]);
    if let Ask::List(kind) = inputs.job.ask {
        sort_by_name(&mut result[kind.key()]);
    }
    // Each era adds members of its own, so only those that the backend always sends are compared.
    for (key, value) in expected(inputs, prefix, ticket)?.as_object().into_iter().flatten() {
        ensure!(result[key] == *value, "the result's {key} is wrong: {}", reply.excerpt());
    }
    Ok(())
}

fn expected(inputs: &Inputs, prefix: &str, ticket: usize) -> Result<Value> {
    let text: String = serde_json::from_str(&format!(r#""{}""#, inputs.reply))?;
    let content = json!({"type": "text", "text": format!("{ticket} {text}")});
    Ok(match inputs.job.ask {
        Ask::Call | Ask::FirstCall if inputs.job.structured => {
            let structure: Value = serde_json::from_str(&inputs.structure)?;
            json!({"content": [content], "structuredContent": structure})
        }
        Ask::Call | Ask::FirstCall => json!({"content": [content]}),
        Ask::GetPrompt => json!({"messages": [{"role": "user", "content": content}]}),
        Ask::ReadResource => json!({"contents": [{"uri": inputs.resource().uri(), "text": text}]}),
        Ask::List(kind) => {
            let mut items = inputs.items.iter().map(|item| item.listed(kind, prefix)).collect();
            sort_by_name(&mut items);
            json!({kind.key(): items})
        }
        Ask::Initialize => bail!("each gateway has its own result for initialize"),
    })
}

fn sort_by_name(list: &mut Value) {
    if let Some(items) = list.as_array_mut() {
        items.sort_by(|a, b| a["name"].as_str().cmp(&b["name"].as_str()));
    }
}

fn split(body: &[u8], ticket: &[u8]) -> Vec<Vec<u8>> {
    let mut start = 0;
    let ends = memmem::find_iter(body, ticket).chain([body.len()]);
    ends.map(|end| body[std::mem::replace(&mut start, end + ticket.len())..end].to_vec()).collect()
}

fn fits(pattern: &[Vec<u8>], ticket: &[u8], body: &[u8]) -> bool {
    let Some((last, others)) = pattern.split_last() else { return false };
    let rest =
        others.iter().try_fold(body, |rest, piece| rest.strip_prefix(&piece[..])?.strip_prefix(ticket));
    rest == Some(last)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::job::CALL;

    #[test]
    fn only_the_right_reply_passes_before_and_after_a_pattern_is_learnt() {
        let inputs = Inputs::new(CALL, 1);
        let passes = |checker: &Checker, ticket, id: usize, echoed: usize, text: &str| {
            let mut reply = Message::default();
            reply.push_line("HTTP/1.1 200 OK");
            let content = format!(r#"[{{"type":"text","text":"{echoed} {text}"}}]"#);
            reply.body = format!(r#"{{"id":{id},"result":{{"content":{content}}}}}"#).into_bytes();
            checker.check(&inputs, "", ticket, &reply).is_ok()
        };
        let checker = Checker::default();
        for ticket in [inputs.first_ticket, inputs.first_ticket + 1] {
            assert!(!passes(&checker, ticket, ticket - 1, ticket, &inputs.reply));
            assert!(!passes(&checker, ticket, ticket, ticket - 1, &inputs.reply));
            assert!(!passes(&checker, ticket, ticket, ticket, "another text"));
            assert!(passes(&checker, ticket, ticket, ticket, &inputs.reply));
        }
    }
}
