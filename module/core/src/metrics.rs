//! Counters that all workers add to, and their Prometheus text.

use std::collections::BTreeMap;

use prometheus::proto::{self, MetricFamily, MetricType};

use crate::host::{Millis, Node};
use crate::table::{Key, Terms, Usage};

pub const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

const BUCKETS: [Millis; 12] = [1, 5, 10, 25, 50, 100, 250, 1000, 2500, 10_000, 60_000, 300_000];

/// A series starts with these counters: the total, the sum of durations, and one for each bucket.
const COUNTERS_SIZE: usize = 8 * (2 + BUCKETS.len());

pub(crate) struct Metric<const LABELS: usize> {
    name: &'static str,
    help: &'static str,
    labels: [&'static str; LABELS],
}

macro_rules! metrics {
    ($($constant:ident $name:literal [$($label:literal),+] $help:literal;)+) => {
        $(pub(crate) const $constant: Metric<{ [$($label),+].len() }> =
            Metric { name: $name, help: $help, labels: [$($label),+] };)+
        const ALL: &[(&str, &str, &[&str])] = &[$(($constant.name, $constant.help, &$constant.labels)),+];
    };
}

metrics! {
    REQUESTS "mcp_requests_total" ["server", "backend", "tool", "outcome"] "Requests from clients.";
    VENDS "mcp_vends_total" ["server", "backend", "outcome"] "Credentials asked for.";
    SESSIONS "mcp_sessions_total" ["server", "outcome"] "Client sessions opened, restored and closed.";
    BACKEND_SESSIONS "mcp_backend_sessions_total" ["server", "backend", "outcome"] "Backend sessions opened and lost.";
    RETRIES "mcp_retries_total" ["server", "backend"] "Requests sent again after an unknown session.";
    LIST_CACHE "mcp_list_cache_total" ["server", "outcome"] "Lookups in the cache of lists.";
    MAPPING_LOADS "mcp_mapping_loads_total" ["server", "outcome"] "Changes of a mapping file.";
}

impl<const LABELS: usize> Metric<LABELS> {
    pub(crate) fn count(&self, node: &impl Node, labels: [&str; LABELS]) {
        self.observe(node, labels, 0);
    }

    pub(crate) fn observe(&self, node: &impl Node, labels: [&str; LABELS], duration: Millis) {
        if !node.keeps_metrics() {
            return;
        }
        let key = labels.iter().fold(Key::of(node, self.name), |key, label| key.and(label)).finish();
        let bucket = 2 + BUCKETS.partition_point(|&bound| bound < duration);
        let add = |series: &mut [u8]| {
            let counters = series[..COUNTERS_SIZE].as_chunks_mut::<8>().0;
            for (index, amount) in [(0, 1), (1, duration), (bucket, 1)] {
                if let Some(counter) = counters.get_mut(index) {
                    *counter = u64::from_ne_bytes(*counter).wrapping_add(amount).to_ne_bytes();
                }
            }
        };
        // Renewing makes a full table drop the series that has been still for longest.
        let terms = Terms::shared(Millis::MAX / 2);
        node.metrics(|table| {
            if let Some(series) = table.bytes(key, Some(terms.lifetime)) {
                add(series);
            } else if let Ok(mut series) =
                postcard::to_extend(&(self.name, &labels[..]), vec![0; COUNTERS_SIZE])
            {
                add(&mut series);
                table.put_bytes(key, &series, terms);
            }
        });
    }
}

/// All metrics, in Prometheus's text format.
pub fn render(node: &impl Node) -> String {
    let mut records = Vec::new();
    let mut page = 0;
    while node.metrics(|table| table.scan_page(page, |record| records.push(record.to_vec()))).is_some() {
        page += 1;
    }
    let series: BTreeMap<(&str, Vec<&str>), Vec<u64>> = records
        .iter()
        .filter_map(|record| {
            let (counters, identity) = record.split_at_checked(COUNTERS_SIZE)?;
            let counters = counters.as_chunks().0.iter().map(|bytes| u64::from_ne_bytes(*bytes));
            Some((postcard::from_bytes(identity).ok()?, counters.collect()))
        })
        .collect();

    let mut families = Vec::new();
    for &(name, help, labels) in ALL {
        let own = || series.iter().filter(|((metric, _), _)| *metric == name);
        let totals = own().map(|((_, values), counters)| labelled(counter(counters[0]), labels, values));
        families.push(family(name, help, MetricType::COUNTER, totals.collect()));
        if name == REQUESTS.name {
            let times = own().map(|((_, values), counters)| labelled(histogram(counters), labels, values));
            let (name, help) = ("mcp_request_duration_seconds", "How long requests from clients took.");
            families.push(family(name, help, MetricType::HISTOGRAM, times.collect()));
        }
    }
    families.extend(zone_families(node));
    families.retain(|family| !family.get_metric().is_empty());
    // The encoder fails only on a family without a name or without series.
    prometheus::TextEncoder::new().encode_to_string(&families).unwrap_or_default()
}

fn zone_families(node: &impl Node) -> [MetricFamily; 4] {
    let pages: Vec<Usage> =
        (0..).map_while(|page| node.table(|table| table.scan_page(page, |_| ()))).collect();
    let gauge = |name, help, part: fn(&Usage) -> usize| {
        let (mut metric, mut gauge) = (proto::Metric::default(), proto::Gauge::default());
        gauge.set_value(pages.iter().map(part).sum::<usize>() as f64);
        metric.set_gauge(gauge);
        family(name, help, MetricType::GAUGE, vec![metric])
    };
    let evictions = vec![counter(pages.iter().map(|page| page.evictions).sum())];
    [
        gauge("mcp_sessions", "Client sessions in the zone.", |page| page.sessions),
        gauge("mcp_zone_bytes", "The zone's room for sessions.", |page| page.bytes),
        gauge("mcp_zone_used_bytes", "What the zone's live records take.", |page| page.used_bytes),
        family(
            "mcp_zone_evictions_total",
            "Live records dropped from a full zone.",
            MetricType::COUNTER,
            evictions,
        ),
    ]
}

fn family(name: &str, help: &str, kind: MetricType, series: Vec<proto::Metric>) -> MetricFamily {
    let mut family = MetricFamily::default();
    family.set_name(name.into());
    family.set_help(help.into());
    family.set_field_type(kind);
    family.set_metric(series);
    family
}

fn labelled(mut metric: proto::Metric, names: &[&str], values: &[&str]) -> proto::Metric {
    let pairs = names.iter().zip(values).map(|(&name, &value)| {
        let mut pair = proto::LabelPair::default();
        pair.set_name(name.into());
        pair.set_value(value.into());
        pair
    });
    metric.set_label(pairs.collect());
    metric
}

fn counter(value: u64) -> proto::Metric {
    let (mut metric, mut counter) = (proto::Metric::default(), proto::Counter::default());
    counter.set_value(value as f64);
    metric.set_counter(counter);
    metric
}

fn histogram(counters: &[u64]) -> proto::Metric {
    let (mut metric, mut histogram) = (proto::Metric::default(), proto::Histogram::default());
    histogram.set_sample_count(counters[0]);
    histogram.set_sample_sum(counters[1] as f64 / 1000.0);
    let buckets = BUCKETS.iter().zip(&counters[2..]).scan(0, |so_far, (&bound, count)| {
        *so_far += count;
        let mut bucket = proto::Bucket::default();
        bucket.set_upper_bound(bound as f64 / 1000.0);
        bucket.set_cumulative_count(*so_far);
        Some(bucket)
    });
    histogram.set_bucket(buckets.collect());
    metric.set_histogram(histogram);
    metric
}
