//! Runs the steps of the demo that happen while its workers run: killing a worker, and dealing with the bad order.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context;
use console::style;
use indicatif::ProgressBar;
use rustix::process::{Pid, Signal, kill_process};
use weirgate_api::select_records::Selection;
use weirgate_api::text::count;
use weirgate_api::{GetGroupRequest, GetLagRequest, Group, KeyState, SelectRecords};
use weirgate_client::Client;

use super::orders::{BAD_ORDER_CUSTOMER, CUSTOMERS, GROUP, ORDERS_PER_CUSTOMER, STREAM, TOTAL_ORDERS, customer_name};
use super::trace::Trace;
use super::{say, say_step};
use crate::commands::group::describe;
use crate::commands::{call, lag};
use crate::terminal;

const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// Watches the demo's workers, shows their progress, and takes each step when its moment has come.
pub struct Narrator<'a> {
    client: &'a Client,
    trace_path: PathBuf,
    /// This is the process id of the worker that the demo has killed, once it has.
    killed_process: Option<u32>,
    /// There is one bar for each customer.
    bars: Vec<ProgressBar>,
    /// Without a terminal there are no bars, so a line is printed for each quarter of the orders. This counts them.
    quarters_reported: u64,
}

impl<'a> Narrator<'a> {
    pub fn new(client: &'a Client, trace_path: PathBuf) -> Self {
        let bars = (0..CUSTOMERS).map(customer_bar).collect();
        Self { client, trace_path, killed_process: None, bars, quarters_reported: 0 }
    }

    /// Runs steps 3 to 5, and returns the group's status once it has finished every order.
    pub async fn run(&mut self) -> anyhow::Result<Group> {
        self.kill_a_worker().await?;
        self.show_held_order().await?;
        self.skip_held_order().await?;
        self.wait_for_group(|group| group.progress.is_some_and(|progress| progress.lag == 0)).await
    }

    /// Waits until half of the orders are done, and then kills the worker that is running an order of the first
    /// customer.
    async fn kill_a_worker(&mut self) -> anyhow::Result<()> {
        let process = loop {
            let (trace, _) = self.poll().await?;
            if trace.orders_done > TOTAL_ORDERS / 2
                && let Some(process) = trace.customers[0].running_process
            {
                break process;
            }
        };
        say_step(3, format_args!("Killing a worker (process {process}) with SIGKILL, in the middle of an order."));
        self.killed_process = Some(process);
        kill_process(Pid::from_raw(process as i32).context("no process id")?, Signal::KILL)?;
        Ok(())
    }

    /// Waits until only the bad order and those behind it are left, and shows them as `group show` and `lag` would.
    async fn show_held_order(&mut self) -> anyhow::Result<()> {
        let group = self.wait_for_group(has_only_a_held_key_left).await?;
        say_step(4, "The other customers are done. The bad order is held, and only its own customer waits:");
        for line in describe::keys(&group.top_keys).lines() {
            say(format_args!("   {line}"));
        }

        let client = self.client;
        let mut responses = call!(client.streams().get_lag(GetLagRequest { stream: STREAM.into() }))?;
        let lags = responses.message().await?.context("no lag was reported")?.lags;
        say("\n   `weirgate lag` says so too:");
        for line in lag::describe(&lags).lines() {
            // Only the first clause of a status is shown.
            let shortened = line.split(';').next().unwrap_or(line);
            say(format_args!("   {shortened}"));
        }
        Ok(())
    }

    /// Makes the bad order a dead letter, so that its customer's later orders can run.
    async fn skip_held_order(&self) -> anyhow::Result<()> {
        let client = self.client;
        let key = customer_name(BAD_ORDER_CUSTOMER);
        say_step(
            5,
            format_args!("Setting it aside, so that they go on: weirgate group skip {STREAM} {GROUP} --key {key}"),
        );
        let request = SelectRecords {
            stream: STREAM.into(),
            group: GROUP.into(),
            partition: None,
            drop: false,
            selection: Some(Selection::Key(key.into())),
        };
        call!(client.groups().skip_records(request))?;
        Ok(())
    }

    pub fn read_trace(&self) -> anyhow::Result<Trace> {
        Trace::parse(&std::fs::read_to_string(&self.trace_path)?, self.killed_process)
    }

    /// Polls until the group's status meets `condition`, and returns that status.
    async fn wait_for_group(&mut self, condition: impl Fn(&Group) -> bool) -> anyhow::Result<Group> {
        loop {
            let (_, group) = self.poll().await?;
            if condition(&group) {
                return Ok(group);
            }
        }
    }

    /// Waits a moment, and then shows the progress. Returns the workers' trace and the group's status that it showed.
    async fn poll(&mut self) -> anyhow::Result<(Trace, Group)> {
        tokio::time::sleep(POLL_INTERVAL).await;
        let client = self.client;
        let request = GetGroupRequest {
            stream: STREAM.into(),
            group: GROUP.into(),
            top_keys: CUSTOMERS as u32,
            for_drain: false,
        };
        let group = call!(client.groups().get_group(request))?;
        let trace = self.read_trace()?;
        self.show_progress(&trace, &group);
        Ok((trace, group))
    }

    fn show_progress(&mut self, trace: &Trace, group: &Group) {
        for (index, (bar, customer)) in self.bars.iter().zip(&trace.customers).enumerate() {
            let key = group.top_keys.iter().find(|key| key.key() == customer_name(index).as_bytes());
            let message = match key.map(|key| key.state()) {
                Some(KeyState::Held) => style("held").for_stderr().red().to_string(),
                Some(KeyState::Delayed) => style("waiting to retry").for_stderr().yellow().to_string(),
                _ => customer.running_process.map(|process| format!("process {process}")).unwrap_or_default(),
            };
            bar.set_position(customer.last_done);
            bar.set_message(message);
        }
        let quarters_done = 4 * trace.orders_done / TOTAL_ORDERS;
        if self.bars[0].is_hidden() && quarters_done > self.quarters_reported {
            self.quarters_reported += 1;
            say(format_args!("   {} done", count(trace.orders_done, "order")));
        }
    }
}

fn customer_bar(customer: usize) -> ProgressBar {
    let bar = terminal::bar("   {prefix} [{bar:40.green}] {pos:>3}/{len} {msg}").with_prefix(customer_name(customer));
    bar.set_length(ORDERS_PER_CUSTOMER);
    bar
}

fn has_only_a_held_key_left(group: &Group) -> bool {
    group.progress.is_some_and(|progress| progress.held == 1 && progress.delayed == 0 && progress.runnable == 0)
}
