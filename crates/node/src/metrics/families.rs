//! Builds Prometheus metrics from figures that are worked out at the time of a scrape.

use std::collections::BTreeMap;

use prometheus::proto::{Counter, Gauge, LabelPair, Metric, MetricFamily, MetricType};

/// This collects figures that are kept elsewhere and only copied for a scrape. A family is all the series of one
/// metric.
#[derive(Default)]
pub struct Families {
    by_name: BTreeMap<&'static str, MetricFamily>,
}

impl Families {
    /// Adds one series to the metric `weirgate_NAME`. The metric is a counter if `name` ends in `_total`, and a gauge
    /// otherwise.
    pub fn set(&mut self, name: &'static str, help: &str, labels: &[(&str, &str)], value: f64) {
        let is_counter = name.ends_with("_total");
        let family = self.by_name.entry(name).or_insert_with(|| {
            let mut family = MetricFamily::default();
            family.set_name(format!("weirgate_{name}"));
            family.set_help(help.into());
            family.set_field_type(if is_counter { MetricType::COUNTER } else { MetricType::GAUGE });
            family
        });
        let pair = |(name, value): &(&str, &str)| {
            let mut pair = LabelPair::default();
            pair.set_name(name.to_string());
            pair.set_value(value.to_string());
            pair
        };
        let mut metric = Metric::from_label(labels.iter().map(pair).collect());
        if is_counter {
            let mut counter = Counter::default();
            counter.set_value(value);
            metric.set_counter(counter);
        } else {
            let mut gauge = Gauge::default();
            gauge.set_value(value);
            metric.set_gauge(gauge);
        }
        family.mut_metric().push(metric);
    }

    pub fn finish(self) -> Vec<MetricFamily> {
        self.by_name.into_values().collect()
    }
}
