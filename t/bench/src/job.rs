//! What a row asks of a gateway, and how that gateway is set up.

pub(crate) const KB: usize = 1024;
pub(crate) const MB: usize = 1024 * KB;

/// The request that is timed.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Ask {
    Initialize,
    /// A call on a session that has no backend session yet.
    FirstCall,
    Call,
    ReadResource,
    GetPrompt,
    List(Kind),
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Kind {
    Tools,
    Resources,
    Prompts,
}

impl Kind {
    /// The member that holds the list, which is also the first half of its method.
    pub(crate) fn key(self) -> &'static str {
        match self {
            Self::Tools => "tools",
            Self::Resources => "resources",
            Self::Prompts => "prompts",
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Era {
    Session,
    Stateless,
}

impl Era {
    pub(crate) fn version(self) -> &'static str {
        match self {
            Self::Session => "2025-11-25",
            Self::Stateless => "2026-07-28",
        }
    }
}

/// What the bulk of a call's arguments is made of.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Shape {
    Prose,
    /// Text that is all `\u` escapes, as Python's `json` writes Chinese.
    Escapes,
    /// Many small JSON values.
    Structure,
}

/// How the backend sends its answer.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Framing {
    Json,
    /// An event stream, all in one write.
    Events,
    /// An event stream, with a write for each event.
    Trickle,
}

/// Where the router takes its tools from, and where it keeps sessions.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Setup {
    /// A mapping file and registry.conf, with the session store.
    Registry,
    /// A mapping file. This setup and those below keep sessions in shared memory alone.
    Mapping,
    ToolDirectives,
    ImportDirectives,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Egress {
    Direct,
    Vended,
    Cached,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Watching {
    Off,
    AccessLog,
    /// Metrics, and the module's variables in the access log.
    Everything,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Job {
    pub(crate) ask: Ask,
    /// How many tools there are, or resources or prompts.
    pub(crate) items: usize,
    pub(crate) argument_bytes: usize,
    pub(crate) reply_bytes: usize,
    pub(crate) argument_shape: Shape,
    /// The reply is many small JSON values, not one long string.
    pub(crate) structured: bool,
    pub(crate) framing: Framing,
    pub(crate) progress_events: usize,
    pub(crate) client_era: Era,
    pub(crate) backend_era: Era,
    pub(crate) sessions: usize,
    pub(crate) backends: usize,
    pub(crate) replicas: usize,
    pub(crate) setup: Setup,
    pub(crate) egress: Egress,
    pub(crate) watching: Watching,
    pub(crate) workers: usize,
    pub(crate) list_cache: bool,
    /// No two of a backend's lists have the same bytes, so each has to be parsed.
    pub(crate) lists_change: bool,
    pub(crate) forwarded_headers: bool,
    pub(crate) backend_tls: bool,
    pub(crate) http2: bool,
    /// `client_body_buffer_size` holds the whole request, which otherwise goes through a file.
    pub(crate) body_in_memory: bool,
}

/// A small call among ten tools, as the registry would deploy it. Every job is a variation on this.
pub(crate) const CALL: Job = Job {
    ask: Ask::Call,
    items: 10,
    argument_bytes: 40,
    reply_bytes: 100,
    argument_shape: Shape::Prose,
    structured: false,
    framing: Framing::Json,
    progress_events: 0,
    client_era: Era::Session,
    backend_era: Era::Session,
    sessions: 32,
    backends: 1,
    replicas: 1,
    setup: Setup::Registry,
    egress: Egress::Direct,
    watching: Watching::Off,
    workers: 1,
    list_cache: true,
    lists_change: false,
    forwarded_headers: false,
    backend_tls: false,
    http2: false,
    body_in_memory: false,
};

impl Job {
    /// Requests in flight: enough to keep a worker busy, and few where each takes milliseconds.
    pub(crate) fn concurrency(&self) -> usize {
        let heavy = self.argument_bytes.max(self.reply_bytes) >= MB
            || self.progress_events >= 1000
            || (matches!(self.ask, Ask::List(_)) && self.items >= 1000);
        if heavy { 4 } else { 32 }
    }

    /// The same bytes without a router: one backend, which speaks the client's era.
    pub(crate) fn unrouted(&self) -> Self {
        Self { backends: 1, replicas: 1, backend_era: self.client_era, ..*self }
    }

    /// The exchanges that this job needs besides /validate, the vend and the one that brings the reply.
    pub(crate) fn side_exchanges(&self) -> usize {
        let stored = self.setup == Setup::Registry;
        match self.ask {
            // The store creates the session, which counts as the reply. Then it records the version.
            Ask::Initialize if stored => 1,
            // The two steps of the handshake, between a look into the store and a write to it.
            Ask::FirstCall if stored => 4,
            Ask::FirstCall => 2,
            Ask::List(_) if !self.list_cache => self.backends - 1,
            _ => 0,
        }
    }

    /// The Lua router has no settings, refuses a body of 10 KB, and caches mappings in 2 MB.
    pub(crate) fn suits_lua(&self) -> bool {
        self.needs_no_settings() && self.argument_bytes < 10 * KB && self.items <= 500
    }

    /// Of a gateway that someone else configured, we know only that it serves the backend's tools.
    pub(crate) fn suits_peer(&self) -> bool {
        self.needs_no_settings() && matches!(self.ask, Ask::Call | Ask::List(Kind::Tools))
    }

    fn needs_no_settings(&self) -> bool {
        let Self { ask, items, argument_bytes, reply_bytes, structured, framing, .. } = *self;
        *self == Self { ask, items, argument_bytes, reply_bytes, structured, framing, ..CALL }
    }
}
