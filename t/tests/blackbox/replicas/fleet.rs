//! Three replicas of one backend, in each of the ways that operators deploy them.

use std::net::IpAddr;

use mcp_router_tests::{Backend, Balancing, Dns, Kind, Location, Mock, Port, Site, balancer};

#[derive(Clone, Copy, Debug)]
pub(super) enum Arrangement {
    /// An `upstream` block, with these directives beside its servers.
    Upstream(&'static str),
    /// A name with three addresses, which nginx looks up when it starts.
    NameAtStart,
    /// The same, looked up through `resolver`.
    Resolver,
    Balancer(Balancing),
}

/// The replicas are called `0`, `1` and `2`.
pub(super) struct Fleet {
    pub(super) replicas: Vec<Backend>,
    pub(super) balancer: Option<Mock>,
    pub(super) dns: Option<Dns>,
    pub(super) site: Site,
}

impl Fleet {
    pub(super) async fn new(arrangement: Arrangement, kind: Kind) -> Self {
        let ports = Port::on_several_addresses(3).into_iter().enumerate();
        let replicas: Vec<_> = ports.map(|(n, port)| Backend::on(port, &n.to_string(), kind)).collect();
        let addresses: Vec<IpAddr> = replicas.iter().map(|replica| replica.address().ip()).collect();
        let by_name =
            Location::new("/main", &format!("http://replicas:{}/mcp", replicas[0].address().port()));
        let (mut front, mut dns) = (None, None);
        let site = match arrangement {
            Arrangement::Upstream(directives) => {
                Site::at(upstream_location()).http(upstream("replicas", &replicas, directives))
            }
            // The C library can't be pointed at a DNS server on another port, so it gets a hosts file.
            Arrangement::NameAtStart => Site::at(by_name).configure(|config| {
                config.hosts(addresses.iter().map(|address| format!("{address} replicas\n")).collect())
            }),
            Arrangement::Resolver => {
                Site::at(by_name.resolver(dns.insert(Dns::start(addresses).await).address()))
            }
            Arrangement::Balancer(balancing) => {
                Site::over(front.insert(balancer(balancing, replicas.iter().map(|replica| &**replica))))
            }
        };
        Self { replicas, balancer: front, dns, site }
    }
}

pub(super) fn upstream_location() -> Location {
    Location::new("/main", "http://replicas/mcp")
}

pub(super) fn upstream<'a>(
    name: &str,
    replicas: impl IntoIterator<Item = &'a Backend>,
    directives: &str,
) -> String {
    let servers: String =
        replicas.into_iter().map(|replica| format!("server {};", replica.address())).collect();
    format!("upstream {name} {{ {servers} {directives} }}")
}

/// The replica and the count in a result of the tool `count`.
pub(super) fn counted(text: &str) -> (usize, usize) {
    let (replica, count) = text.split_once(':').unwrap();
    (replica.parse().unwrap(), count.parse().unwrap())
}
