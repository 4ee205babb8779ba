//! Checks the demo by the trace that its workers write, and not by anything that weirgate itself reports.
//!
//! Each line of the trace is `EVENT CUSTOMER ORDER PROCESS`, where the event is `start`, `done` or `failed`.

use anyhow::{Context, bail, ensure};

use super::orders::{CUSTOMERS, ORDERS_PER_CUSTOMER, customer_name, is_the_bad_order};

/// Says how far one customer's orders have got.
#[derive(Clone, Copy, Debug, Default)]
pub struct Customer {
    /// This is the number of the last order that was done or skipped. Orders count from 1, so 0 means none.
    pub last_done: u64,
    /// This process has started one of the customer's orders, and has not finished it.
    pub running_process: Option<u32>,
    /// This is set if the customer's last event was a failure.
    has_failed: bool,
    /// This is set if the killed worker wrote the customer's last event. It may have been killed after finishing the
    /// order and before acking it, so that order may run once more.
    may_repeat: bool,
}

/// Sums up the lines of the trace.
#[derive(Debug, Default)]
pub struct Trace {
    pub customers: [Customer; CUSTOMERS],
    killed_process: Option<u32>,
    /// At most this many orders were running at the same time.
    pub most_at_once: usize,
    /// This counts the orders that were done. One that was done twice counts once.
    pub orders_done: u64,
    /// This counts the orders that were started again because their worker was killed.
    pub orders_rerun: u64,
}

impl Trace {
    /// Parses the text of a trace. Fails at the first line that shows a customer's orders running out of order, or two
    /// at a time. `killed_process` is the worker that the demo has killed, whose last order may run again.
    pub fn parse(text: &str, killed_process: Option<u32>) -> anyhow::Result<Self> {
        let mut trace = Self { killed_process, ..Self::default() };
        // A last line with no newline is still being written.
        for line in text.split_inclusive('\n').filter(|line| line.ends_with('\n')) {
            let [event, customer, number, process] = line.split_whitespace().collect::<Vec<_>>()[..] else {
                bail!("a bad line: {line}")
            };
            let customer = customer.parse()?;
            let number = number.parse()?;
            let process = process.parse()?;
            match event {
                "start" => trace.start_order(customer, number, process)?,
                _ => trace.end_order(customer, number, process, event)?,
            }
        }
        Ok(trace)
    }

    /// Applies a `start` event, after checking that the order may start now.
    fn start_order(&mut self, index: usize, number: u64, process: u32) -> anyhow::Result<()> {
        let customer = self.customers.get_mut(index).context("no such customer")?;
        let name = customer_name(index);
        // The killed worker never ends its order, so another worker may start that order again.
        let was_interrupted = customer.running_process.is_some() && customer.running_process == self.killed_process;
        ensure!(customer.running_process.is_none() || was_interrupted, "two orders of {name} ran at once");

        let is_next = number == customer.last_done + 1;
        let is_repeat = customer.may_repeat && number == customer.last_done;
        let follows_skipped_order = customer.has_failed && is_the_bad_order(index, number - 1);
        ensure!(
            is_next || is_repeat || follows_skipped_order,
            "order {number} of {name} ran after order {}",
            customer.last_done
        );

        if was_interrupted || is_repeat {
            self.orders_rerun += 1;
        }
        if follows_skipped_order {
            customer.last_done = number - 1;
        }
        customer.running_process = Some(process);
        customer.has_failed = false;
        customer.may_repeat = false;
        self.most_at_once = self.most_at_once.max(self.running_orders());
        Ok(())
    }

    /// Applies a `done` or a `failed` event.
    fn end_order(&mut self, index: usize, number: u64, process: u32, event: &str) -> anyhow::Result<()> {
        let customer = self.customers.get_mut(index).context("no such customer")?;
        let has_succeeded = event == "done";
        if has_succeeded {
            if number > customer.last_done {
                self.orders_done += 1;
            }
            customer.last_done = number;
        }
        customer.running_process = None;
        customer.has_failed = !has_succeeded;
        customer.may_repeat = Some(process) == self.killed_process;
        Ok(())
    }

    /// Counts the orders that have started and not ended, apart from any that the killed worker started.
    fn running_orders(&self) -> usize {
        let processes = self.customers.iter().filter_map(|customer| customer.running_process);
        processes.filter(|process| Some(*process) != self.killed_process).count()
    }

    /// Fails unless every customer has got to the last order.
    pub fn check_complete(&self) -> anyhow::Result<()> {
        for (index, customer) in self.customers.iter().enumerate() {
            if customer.last_done != ORDERS_PER_CUSTOMER {
                bail!("{} got only as far as order {}", customer_name(index), customer.last_done);
            }
        }
        Ok(())
    }
}

#[test]
fn broken_promises_are_caught() {
    let fault =
        |text: &str| Trace::parse(text, Some(9)).and_then(|trace| trace.check_complete()).unwrap_err().to_string();
    assert_eq!(fault("start 0 1 5\nstart 0 2 6\n"), "two orders of customer-01 ran at once");
    assert_eq!(fault("start 0 1 5\ndone 0 1 5\nstart 0 3 5\n"), "order 3 of customer-01 ran after order 1");
    assert_eq!(fault("start 0 1 5\ndone 0 1 5\nstart 0 1 5\n"), "order 1 of customer-01 ran after order 1");
    assert_eq!(fault("start 0 1 9\nstart 0 1 5\ndone 0 1 5\n"), "customer-01 got only as far as order 1");
}
