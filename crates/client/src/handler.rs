//! Calls the user's handler on a reader's records, and turns its results, panics and timeouts into verdicts.

use std::any::Any;
use std::panic::AssertUnwindSafe;
use std::pin::pin;
use std::time::Duration;

use futures::FutureExt;
use futures::future::poll_immediate;
use weirgate_api::text;

use crate::job::{Job, TimeUp};
use crate::reader::Reader;
use crate::{Record, Verdict};

/// Runs `handler` on one record after another, until the reader is stopping.
///
/// A group runs as many of these futures as its concurrency, all on one task.
pub async fn run_handler<V: Into<Verdict>>(reader: &Reader, handler: &impl AsyncFn(Record) -> V, timeout: Duration) {
    let many = true;
    while let Some(mut job) = reader.next_job(many).await {
        run_job(&mut job, handler, timeout).await;
        // Dropping the job reports its last acks, which must not wait while this future yields.
        drop(job);
        // With a full inbox and a handler that never waits, this loop might otherwise never yield to the runtime.
        tokio::task::coop::consume_budget().await;
    }
}

/// Runs `handler` on the job's records in order, until none is left that may start, or the lease ends.
async fn run_job<V: Into<Verdict>>(job: &mut Job, handler: &impl AsyncFn(Record) -> V, timeout: Duration) {
    while let Some(record) = job.start_next() {
        // The handler's future lives only in this block. So it has been dropped, and its work has stopped, before a
        // verdict lets the record or its key go to another handler.
        let result = {
            let mut running = pin!(AssertUnwindSafe(async { handler(record).await.into() }).catch_unwind());
            // A handler that finishes at its first poll costs no lock and no timer.
            match poll_immediate(&mut running).await {
                Some(result) => result,
                None => {
                    // The handler has to wait, and the job's acks and later runs must not wait with it.
                    job.report();
                    tokio::select! {
                        biased;
                        result = running => result,
                        time_up = job.time_up(timeout) => match time_up {
                            TimeUp::LeaseEnded => return,
                            TimeUp::TimedOut => Ok(timeout_verdict(timeout)),
                        },
                    }
                }
            }
        };
        job.settle(result.unwrap_or_else(panic_verdict));
        if job.is_report_due() {
            job.report();
            tokio::task::yield_now().await;
        }
    }
}

fn timeout_verdict(timeout: Duration) -> Verdict {
    let timeout = text::duration(text::millis(timeout));
    Verdict::crash(format_args!("the handler gave no answer within the timeout of {timeout}"))
}

/// Returns the verdict for a handler that panicked. The error has the panic's message, if its payload is text.
fn panic_verdict(payload: Box<dyn Any + Send>) -> Verdict {
    let message = payload.downcast_ref::<String>().map(String::as_str).or(payload.downcast_ref::<&str>().copied());
    Verdict::crash(format_args!("the handler panicked: {}", message.unwrap_or("no message")))
}
