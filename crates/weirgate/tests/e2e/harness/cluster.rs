//! Several nodes on one Kafka, named n0, n1 and so on.

use serde_json::Value;

use super::*;

pub struct Cluster {
    pub nodes: Vec<Process>,
    pub addresses: Vec<String>,
    /// One for each node, if the cluster is wired.
    pub wires: Vec<Wires>,
    pub s3: Option<S3>,
    pub site: Site,
    is_wired: bool,
    host: String,
}

/// All that a node sends to Kafka and to S3, and all that other nodes send to it, goes through these.
pub struct Wires {
    pub kafka: Proxy,
    pub peers: Proxy,
    pub s3: Option<Proxy>,
}

impl Cluster {
    pub fn start(kafka: Kafka, count: usize, flags: &str) -> Self {
        Self::of(kafka, flags, false, None).with_nodes(count)
    }

    /// Its store is the folder `store`, or else S3.
    pub fn wired(count: usize, s3: Option<S3>) -> Self {
        let flags = format!(" --manage-topics --store {}", if s3.is_some() { S3_STORE } else { "store" });
        Self::of(Kafka::shared(), &flags, true, s3).with_nodes(count)
    }

    fn of(kafka: Kafka, flags: &str, is_wired: bool, s3: Option<S3>) -> Self {
        let mut site = Site::beside(kafka);
        site.flags += flags;
        Self { nodes: Vec::new(), addresses: Vec::new(), wires: Vec::new(), s3, site, is_wired, host: own_host() }
    }

    fn with_nodes(mut self, count: usize) -> Self {
        (0..count).for_each(|_| self.launch_another());
        self.nodes.iter_mut().for_each(|node| drop(node.address()));
        self.wait_for_nodes(count);
        self
    }

    fn launch_another(&mut self) {
        let address = format!("{}:{}", self.host, 7420 + self.nodes.len());
        self.wires.extend(self.is_wired.then(|| Wires {
            kafka: Proxy::to_kafka(&self.site.kafka().address),
            peers: Proxy::to(&address),
            s3: self.s3.as_ref().map(|s3| Proxy::to(&s3.address)),
        }));
        self.addresses.push(address);
        self.site.address = Some(self.addresses.join(","));
        self.nodes.push(self.launch(self.nodes.len()));
    }

    pub fn add_node(&mut self) {
        self.launch_another();
        self.nodes.last_mut().unwrap().address();
    }

    pub fn launch(&self, node: usize) -> Process {
        let line = format!("serve {} --node n{node} --listen {}", self.site.flags, self.addresses[node]);
        let Some(Wires { kafka, peers, s3 }) = self.wires.get(node) else { return self.site.start(&line) };
        let line = line.replace(&self.site.kafka().address, &kafka.address);
        let mut command = self.site.command(&format!("{line} --advertise {} --data n{node}", peers.address));
        self.s3.iter().zip(s3).for_each(|(s3, proxy)| _ = s3.give_to(&mut command, &proxy.address));
        Process::start(&mut command)
    }

    pub fn restart(&mut self, node: usize) {
        self.nodes[node].kill();
        self.nodes[node] = self.launch(node);
        self.nodes[node].address();
    }

    /// The servers, from this one on.
    pub fn from(&self, node: usize) -> String {
        format!("--server {}", [&self.addresses[node..], &self.addresses[..node]].concat().join(","))
    }

    pub fn listed(&self, by: usize) -> Vec<Value> {
        self.site.run(&format!("nodes --format json {}", self.from(by))).json_lines()
    }

    pub fn wait_for_nodes(&self, count: usize) {
        self.wait_until_it_sees(0, count);
    }

    pub fn wait_until_it_sees(&self, node: usize, count: usize) {
        wait_until("the nodes to share the shards", || {
            self.listed(node).iter().filter(|node| node["alive"] == true && node["joining"] == false).count() == count
        });
    }
}
