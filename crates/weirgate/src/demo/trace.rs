//! Judges the demo by what its workers wrote down, and by nothing that weirgate says.

use anyhow::{Context, bail, ensure};

use super::{BAD_ORDER, CUSTOMERS, ORDERS_EACH, customer_name};

#[derive(Clone, Copy, Debug, Default)]
pub struct Customer {
    /// The last order that was done. They count from 1.
    pub done: u64,
    /// The process that is running one of its orders.
    pub running: Option<u32>,
    failed: bool,
    /// A worker was killed between finishing an order and saying so, so that order may come once more.
    may_repeat: bool,
}

#[derive(Debug, Default)]
pub struct Trace {
    pub customers: [Customer; CUSTOMERS],
    pub killed: Option<u32>,
    pub most_at_once: usize,
    pub done: u64,
    /// Orders that were started again after the kill.
    pub rerun: u64,
}

impl Trace {
    /// Fails at the first line that breaks the promise.
    pub fn read(text: &str, killed: Option<u32>) -> anyhow::Result<Self> {
        let mut trace = Self { killed, ..Self::default() };
        for line in text.split_inclusive('\n').filter(|line| line.ends_with('\n')) {
            let [event, customer, number, process] = line.split_whitespace().collect::<Vec<_>>()[..] else {
                bail!("a bad line: {line}")
            };
            trace.apply(event, customer.parse()?, number.parse()?, process.parse()?)?;
        }
        Ok(trace)
    }

    fn apply(&mut self, event: &str, index: usize, number: u64, process: u32) -> anyhow::Result<()> {
        let (customer, name) = (self.customers.get_mut(index).context("no such customer")?, customer_name(index));
        if event != "start" {
            self.done += u64::from(event == "done" && number > customer.done);
            let done = if event == "done" { number } else { customer.done };
            *customer =
                Customer { done, running: None, failed: event != "done", may_repeat: Some(process) == self.killed };
            return Ok(());
        }
        ensure!(customer.running.is_none() || customer.running == self.killed, "two orders of {name} ran at once");
        let is_repeat = customer.may_repeat && number == customer.done;
        let follows_skip = customer.failed && (index, number - 1) == BAD_ORDER;
        ensure!(
            number == customer.done + 1 || is_repeat || follows_skip,
            "order {number} of {name} ran after order {}",
            customer.done
        );
        self.rerun += u64::from(customer.running.is_some() || is_repeat);
        *customer = Customer {
            done: if follows_skip { number - 1 } else { customer.done },
            running: Some(process),
            ..Customer::default()
        };
        let is_running = |customer: &&Customer| customer.running.is_some() && customer.running != self.killed;
        self.most_at_once = self.most_at_once.max(self.customers.iter().filter(is_running).count());
        Ok(())
    }

    pub fn check_complete(&self) -> anyhow::Result<()> {
        match self.customers.iter().position(|customer| customer.done != ORDERS_EACH) {
            Some(index) => bail!("{} got only as far as order {}", customer_name(index), self.customers[index].done),
            None => Ok(()),
        }
    }
}

#[test]
fn broken_promises_are_caught() {
    let fault =
        |text: &str| Trace::read(text, Some(9)).and_then(|trace| trace.check_complete()).unwrap_err().to_string();
    assert_eq!(fault("start 0 1 5\nstart 0 2 6\n"), "two orders of customer-01 ran at once");
    assert_eq!(fault("start 0 1 5\ndone 0 1 5\nstart 0 3 5\n"), "order 3 of customer-01 ran after order 1");
    assert_eq!(fault("start 0 1 5\ndone 0 1 5\nstart 0 1 5\n"), "order 1 of customer-01 ran after order 1");
    assert_eq!(fault("start 0 1 9\nstart 0 1 5\ndone 0 1 5\n"), "customer-01 got only as far as order 1");
}
