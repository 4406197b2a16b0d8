//! nginx.conf and the files beside it.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::{env, fs};

use super::repository;
use super::steering::PROBE;

/// Directives for each level of an nginx.conf with one server. The rig adds what any nginx needs to run.
///
/// `{prefix}` in a directive stands for nginx's folder. Replies name their worker in `X-Worker`.
#[derive(Clone, Default)]
pub struct Config {
    workers: Option<usize>,
    main: String,
    http: String,
    listen: String,
    server: String,
    files: BTreeMap<String, Vec<u8>>,
    pub(super) environment: BTreeMap<String, String>,
}

impl Config {
    pub fn new() -> Self {
        Self::default()
    }

    pub fn workers(mut self, count: usize) -> Self {
        self.workers = Some(count);
        self
    }

    pub fn main(mut self, directives: impl AsRef<str>) -> Self {
        append(&mut self.main, directives.as_ref());
        self
    }

    pub fn http(mut self, directives: impl AsRef<str>) -> Self {
        append(&mut self.http, directives.as_ref());
        self
    }

    /// Parameters for the server's `listen`, such as `ssl` or `http2`.
    pub fn listen(mut self, parameters: &str) -> Self {
        self.listen = parameters.to_owned();
        self
    }

    pub fn server(mut self, directives: impl AsRef<str>) -> Self {
        append(&mut self.server, directives.as_ref());
        self
    }

    /// A file to write, at a path relative to nginx.conf.
    pub fn file(mut self, path: &str, content: impl Into<Vec<u8>>) -> Self {
        self.files.insert(path.to_owned(), content.into());
        self
    }

    /// A variable for nginx's environment. It has no `SECRET_KEY` unless one is given here.
    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.environment.insert(name.to_owned(), value.to_owned());
        self
    }

    /// What nginx finds in place of /etc/hosts. It needs nss_wrapper (Debian: `libnss-wrapper`).
    pub fn hosts(self, lines: String) -> Self {
        self.file("hosts", lines)
            .env("LD_PRELOAD", "libnss_wrapper.so")
            .env("NSS_WRAPPER_HOSTS", "hosts")
            // AddressSanitizer can't live with that way of binding.
            .env("NSS_WRAPPER_DISABLE_DEEPBIND", "1")
    }

    pub(super) fn worker_count(&self) -> usize {
        self.workers.unwrap_or(1)
    }

    pub(super) fn write(&self, prefix: &Path, address: SocketAddr) {
        let registry_conf = fs::read(repository().join("nginx-conf/registry.conf")).expect("registry.conf");
        write_file(&prefix.join("mcp-router/registry.conf"), &registry_conf);
        for (path, content) in &self.files {
            write_file(&prefix.join(path), content);
        }
        let text = self.render(address).replace("{prefix}", &prefix.to_string_lossy());
        write_file(&prefix.join("nginx.conf"), text.as_bytes());
    }

    fn render(&self, address: SocketAddr) -> String {
        let Self { main, http, listen, server, .. } = self;
        let module = module();
        let module = module.display();
        let workers = self.worker_count();
        // Workers would otherwise become `nobody`, who can't read the temporary folder.
        let user = if rustix::process::geteuid().is_root() { "user root;" } else { "" };
        // Without it, one worker accepts nearly every connection.
        let reuseport = if workers > 1 { "reuseport" } else { "" };
        format!(
            "load_module {module};
            daemon off;
            {user}
            worker_processes {workers};
            pid nginx.pid;
            lock_file nginx.lock;
            error_log error.log info;
            {main}
            events {{ worker_connections 1000; }}
            http {{
                access_log off;
                client_body_temp_path body_temp;
                proxy_temp_path proxy_temp;
                fastcgi_temp_path fastcgi_temp;
                uwsgi_temp_path uwsgi_temp;
                scgi_temp_path scgi_temp;
                {http}
                server {{
                    listen {address} {reuseport} {listen};
                    add_header X-Worker $pid always;
                    location = {PROBE} {{ return 204; }}
                    {server}
                }}
            }}"
        )
    }
}

fn module() -> PathBuf {
    let path = env::var_os("MCP_ROUTER_MODULE")
        .map_or_else(|| "dist/ngx_http_mcp_router_module.so".into(), PathBuf::from);
    repository().join(path)
}

fn append(level: &mut String, directives: &str) {
    level.push_str(directives);
    level.push('\n');
}

pub(super) fn write_file(path: &Path, content: &[u8]) {
    fs::create_dir_all(path.parent().expect("a path below the prefix")).expect("creating a folder");
    // Emptying a file first can wait for the disk, and nginx would see it empty for that long.
    let mut file =
        File::options().write(true).create(true).truncate(false).open(path).expect("opening a file");
    file.write_all(content).and_then(|()| file.set_len(content.len() as u64)).expect("writing a file");
}
