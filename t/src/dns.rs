//! A DNS server on loopback, for nginx's `resolver`.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::{Arc, Mutex};

use tokio::net::UdpSocket;
use tokio::task::JoinHandle;

const HEADER_LENGTH: usize = 12;
const TYPE_A: [u8; 2] = [0, 1];

/// Answers every name with the same IPv4 addresses.
pub struct Dns {
    address: SocketAddr,
    answers: Arc<Mutex<Vec<IpAddr>>>,
    task: JoinHandle<()>,
}

impl Dns {
    pub async fn start(answers: Vec<IpAddr>) -> Self {
        let socket = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0)).await.expect("a free loopback port");
        let address = socket.local_addr().expect("a bound socket has an address");
        let answers = Arc::new(Mutex::new(answers));
        let current = answers.clone();
        let task = tokio::spawn(async move {
            let mut query = [0; 512];
            while let Ok((length, sender)) = socket.recv_from(&mut query).await {
                let response = respond(&query[..length], &current.lock().unwrap());
                socket.send_to(&response, sender).await.expect("sending on loopback");
            }
        });
        Self { address, answers, task }
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    pub fn set_answers(&self, answers: Vec<IpAddr>) {
        *self.answers.lock().unwrap() = answers;
    }
}

impl Drop for Dns {
    fn drop(&mut self) {
        self.task.abort();
    }
}

/// RFC 1035, 4.1. nginx's queries are a header and one question, which ends in its type and class.
fn respond(query: &[u8], answers: &[IpAddr]) -> Vec<u8> {
    let (id, question) = (&query[..2], &query[HEADER_LENGTH..]);
    let answers = if question[question.len() - 4..].starts_with(&TYPE_A) { answers } else { &[] };
    let (flags, counts) = ([0x81, 0x80], [0, 1, 0, answers.len() as u8, 0, 0, 0, 0]);
    let mut response = [id, &flags, &counts, question].concat();
    for answer in answers {
        let IpAddr::V4(answer) = answer else { panic!("{answer} doesn't fit an A record") };
        let (name_as_asked, internet, ttl, length) =
            ([0xc0, HEADER_LENGTH as u8], [0, 1], [0, 0, 0, 1], [0, 4]);
        response.extend([&name_as_asked[..], &TYPE_A, &internet, &ttl, &length, &answer.octets()].concat());
    }
    response
}
