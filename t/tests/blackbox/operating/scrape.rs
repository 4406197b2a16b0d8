//! The metrics, as Prometheus's own parser reads them.

use std::collections::BTreeSet;
use std::io::Write;
use std::process::{Command, Stdio};

use mcp_router_tests::{Nginx, eventually, repository};
use serde_json::Value;

pub(super) const METRICS: &str = "location = /metrics { mcp_metrics; }";

pub(super) struct Scrape {
    pub(super) text: String,
    /// Each with its `name`, `labels` and `value`, and the `type` of its family.
    pub(super) samples: Vec<Value>,
}

impl Scrape {
    pub(super) async fn of(nginx: &Nginx) -> Self {
        let response = nginx.client_at("/metrics").get().await.finish().await;
        assert_eq!(response.status, 200, "{response:?}");
        Self { samples: parse(&response.body), text: response.body_text() }
    }

    /// Scrapes once `count` requests are counted, which each is only after its response has left.
    pub(super) async fn after(nginx: &Nginx, count: u32) -> Self {
        let counted = async || {
            let text = nginx.client_at("/metrics").get().await.finish().await.body_text();
            let series = text.lines().filter(|line| line.starts_with("mcp_requests_total{"));
            series.map(|line| line.rsplit(' ').next().unwrap().parse::<u32>().unwrap()).sum::<u32>() >= count
        };
        eventually(&format!("{count} requests in the metrics"), counted).await;
        Self::of(nginx).await
    }

    /// The samples of this name that have these labels, and any others.
    pub(super) fn select(&self, name: &str, labels: &[(&str, &str)]) -> impl Iterator<Item = &Value> {
        self.samples.iter().filter(move |sample| {
            sample["name"] == name && labels.iter().all(|&(label, value)| sample["labels"][label] == value)
        })
    }

    pub(super) fn sum(&self, name: &str, labels: &[(&str, &str)]) -> f64 {
        self.select(name, labels).map(|sample| sample["value"].as_f64().unwrap()).sum()
    }

    /// Every value that a label has, in any metric.
    pub(super) fn values_of(&self, label: &str) -> Vec<&str> {
        let values: BTreeSet<_> =
            self.samples.iter().filter_map(|sample| sample["labels"][label].as_str()).collect();
        values.into_iter().collect()
    }
}

fn parse(text: &[u8]) -> Vec<Value> {
    let mut parser = Command::new(repository().join("target/sdk/venv/bin/python"))
        .arg(repository().join("t/sdk/metrics.py"))
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .expect("the Python of t/sdk/install");
    parser.stdin.take().unwrap().write_all(text).unwrap();
    let output = parser.wait_with_output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}
