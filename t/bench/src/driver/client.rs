//! An MCP client of either era.
//!
//! Each request takes a ticket: a number that is its id, its progress token and an argument that the
//! backend repeats. So no reply can pass for another request's.

use std::cell::Cell;
use std::fmt::Arguments;
use std::rc::Rc;

use anyhow::{Context, Result, ensure};

use super::check::{self, Checker};
use super::lane::Lane;
use crate::inputs::Inputs;
use crate::job::{Ask, Era};
use crate::wire::put;

/// Beyond this many sessions, users have several each.
const USERS: usize = 1000;
const CLIENT_INFO: &str = r#"{"name":"bench","version":"1"}"#;

pub(super) struct Client {
    pub(super) inputs: Rc<Inputs>,
    /// What the gateway puts before the backend's tool names.
    prefix: String,
    next_ticket: Cell<usize>,
    checker: Checker,
}

pub(super) struct Session {
    user: usize,
    id: Option<String>,
}

impl Client {
    pub(super) fn new(inputs: Rc<Inputs>, prefix: &str) -> Self {
        let next_ticket = Cell::new(inputs.first_ticket);
        Self { inputs, prefix: prefix.to_owned(), next_ticket, checker: Checker::default() }
    }

    pub(super) fn change_inputs(&mut self, inputs: Rc<Inputs>) {
        self.inputs = inputs;
        self.checker = Checker::default();
    }

    pub(super) async fn open(&self, lane: &mut Lane, index: usize) -> Result<Session> {
        let mut session = Session { user: index % USERS, id: None };
        if self.inputs.job.client_era == Era::Session {
            self.initialize(lane, session.user).await?;
            session.id = lane.reply.header("mcp-session-id").map(str::to_owned);
            self.write_headers(lane, &session);
            put!(lane.body, r#"{{"jsonrpc":"2.0","method":"notifications/initialized"}}"#);
            lane.exchange("POST").await?;
            check::status(&lane.reply, "202")?;
        }
        Ok(session)
    }

    pub(super) async fn learn_prefix(&mut self, lane: &mut Lane, session: &Session) -> Result<()> {
        let ticket = self.take_ticket();
        self.write(lane, session, ticket, "tools/list", None, format_args!(""));
        lane.exchange("POST").await?;
        let (_, result) = check::unwrap(&lane.reply, ticket)?;
        let mut names =
            result["tools"].as_array().into_iter().flatten().filter_map(|tool| tool["name"].as_str());
        let prefix = names.find_map(|name| name.strip_suffix(&self.inputs.items[0].name));
        self.prefix = prefix.context("it doesn't list the mock backend's tools")?.to_owned();
        Ok(())
    }

    /// Sends the job's request, and checks the reply.
    pub(super) async fn ask(&self, lane: &mut Lane, session: &Session) -> Result<()> {
        let inputs = &*self.inputs;
        let ticket = self.take_ticket();
        let mut call = |method, prefix: &str| {
            let name = [prefix, &inputs.item_for(ticket).name].concat();
            let stamp = format!(r#""ticket":"{ticket}","user":"user{}""#, session.user);
            let text = &inputs.argument;
            self.write(
                lane,
                session,
                ticket,
                method,
                Some(&name),
                format_args!(r#""name":"{name}","arguments":{{{stamp},"text":{text}}},"#),
            );
        };
        match inputs.job.ask {
            Ask::Initialize => return self.initialize(lane, session.user).await,
            Ask::Call | Ask::FirstCall => call("tools/call", &self.prefix),
            Ask::GetPrompt => call("prompts/get", ""),
            Ask::ReadResource => {
                let uri = inputs.resource().uri();
                self.write(
                    lane,
                    session,
                    ticket,
                    "resources/read",
                    Some(&uri),
                    format_args!(r#""uri":"{uri}","#),
                );
            }
            Ask::List(kind) => {
                self.write(lane, session, ticket, &format!("{}/list", kind.key()), None, format_args!(""));
            }
        }
        lane.exchange("POST").await?;
        self.checker.check(inputs, &self.prefix, ticket, &lane.reply)
    }

    pub(super) async fn listen(&self, lane: &mut Lane, session: &Session) -> Result<()> {
        if self.inputs.job.client_era == Era::Session {
            self.write_headers(lane, session);
            lane.open_stream("GET").await?;
        } else {
            let wanted = format_args!(r#""notifications":{{"toolsListChanged":true}},"#);
            self.write(lane, session, self.take_ticket(), "subscriptions/listen", None, wanted);
            lane.open_stream("POST").await?;
        }
        check::status(&lane.reply, "200")
    }

    async fn initialize(&self, lane: &mut Lane, user: usize) -> Result<()> {
        let (ticket, version) = (self.take_ticket(), Era::Session.version());
        self.write(
            lane,
            &Session { user, id: None },
            ticket,
            "initialize",
            None,
            format_args!(r#""protocolVersion":"{version}","capabilities":{{}},"clientInfo":{CLIENT_INFO},"#),
        );
        lane.exchange("POST").await?;
        let (_, result) = check::unwrap(&lane.reply, ticket)?;
        ensure!(result["protocolVersion"] == version, "initialize gave another version: {result}");
        // A gateway may do without sessions, but then it isn't doing the work of this row.
        let opened = lane.reply.header("mcp-session-id").is_some();
        ensure!(opened || self.inputs.job.ask != Ask::Initialize, "initialize opened no session");
        Ok(())
    }

    fn take_ticket(&self) -> usize {
        self.next_ticket.replace(self.next_ticket.get() + 1)
    }

    /// Writes a request into `lane`. Each member of `params` ends with a comma.
    fn write(
        &self,
        lane: &mut Lane,
        session: &Session,
        ticket: usize,
        method: &str,
        name: Option<&str>,
        params: Arguments,
    ) {
        let job = &self.inputs.job;
        self.write_headers(lane, session);
        let Lane { headers, body, .. } = lane;
        put!(body, r#"{{"jsonrpc":"2.0","id":{ticket},"method":"{method}","params":{{{params}"#);
        if job.client_era == Era::Stateless {
            put!(headers, "Mcp-Method: {method}\r\n");
            if let Some(name) = name {
                put!(headers, "Mcp-Name: {name}\r\n");
            }
            let (namespace, version) = ("io.modelcontextprotocol", Era::Stateless.version());
            put!(body, r#""_meta":{{"{namespace}/protocolVersion":"{version}","#);
            put!(body, r#""{namespace}/clientInfo":{CLIENT_INFO},"{namespace}/clientCapabilities":{{}}}},"#);
        } else if job.progress_events > 0 && name.is_some() {
            put!(body, r#""_meta":{{"progressToken":{ticket}}},"#);
        }
        body.pop_if(|last| *last == b',');
        put!(body, "}}}}");
    }

    fn write_headers(&self, lane: &mut Lane, Session { user, id }: &Session) {
        let Inputs { job, token_padding, .. } = &*self.inputs;
        let headers = &mut lane.headers;
        put!(headers, "Authorization: Bearer user{user}.{token_padding}\r\n");
        put!(headers, "Content-Type: application/json\r\nAccept: application/json, text/event-stream\r\n");
        put!(headers, "MCP-Protocol-Version: {}\r\n", job.client_era.version());
        if let Some(id) = id {
            put!(headers, "Mcp-Session-Id: {id}\r\n");
        }
        if job.forwarded_headers {
            put!(headers, "X-Tenant: user{user}\r\nX-Project: user{user}\r\n");
        }
    }
}
