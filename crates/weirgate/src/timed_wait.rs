//! Puts librdkafka's waits on the monotonic clock.
//!
//! librdkafka's threads sleep until a wall-clock time. If the wall clock were set back, its timers would stop for as
//! long, and a new producer would send nothing. It has no setting for this, but all its timed waits call C's
//! `cnd_timedwait`. This module defines that function, and the linker uses it in place of glibc's.
#![allow(unsafe_code, reason = "FFI")]

use std::ffi::c_int;
use std::time::{Duration, SystemTime};

use libc::{CLOCK_MONOTONIC, ETIMEDOUT, clockid_t, pthread_cond_t, pthread_mutex_t, timespec};

/// Every wait is cut to this length, because the wall clock may also be set back after librdkafka has computed a
/// deadline and before this module reads the clock. librdkafka repeats a wait that ends early.
const LONGEST_WAIT: Duration = Duration::from_secs(1);

// These are the return values of `cnd_timedwait`, from glibc's `<threads.h>`.
const THRD_SUCCESS: c_int = 0;
const THRD_ERROR: c_int = 2;
const THRD_TIMEDOUT: c_int = 4;

unsafe extern "C" {
    fn pthread_cond_clockwait(
        condition: *mut pthread_cond_t,
        mutex: *mut pthread_mutex_t,
        clock: clockid_t,
        deadline: *const timespec,
    ) -> c_int;
}

fn to_duration(time: &timespec) -> Duration {
    Duration::new(time.tv_sec.max(0) as u64, time.tv_nsec as u32)
}

/// Waits on `condition` until the wall-clock time `deadline`, but measures the wait on the monotonic clock.
///
/// # Safety
/// As for the C function: all three arguments point to live values, and the caller holds the mutex.
#[unsafe(no_mangle)]
unsafe extern "C" fn cnd_timedwait(
    condition: *mut pthread_cond_t,
    mutex: *mut pthread_mutex_t,
    deadline: &timespec,
) -> c_int {
    let time_left = to_duration(deadline).saturating_sub(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default());
    // The copy only initializes the variable. It then holds the monotonic time, and finally the monotonic deadline.
    let mut time = *deadline;
    // SAFETY: the caller promises that the pointers are live and that it holds the mutex. In glibc, C's conditions and
    // mutexes are those of pthreads.
    let code = unsafe {
        libc::clock_gettime(CLOCK_MONOTONIC, &mut time);
        let monotonic_deadline = to_duration(&time) + time_left.min(LONGEST_WAIT);
        time.tv_sec = monotonic_deadline.as_secs() as _;
        time.tv_nsec = monotonic_deadline.subsec_nanos() as _;
        pthread_cond_clockwait(condition, mutex, CLOCK_MONOTONIC, &time)
    };
    match code {
        0 => THRD_SUCCESS,
        ETIMEDOUT => THRD_TIMEDOUT,
        _ => THRD_ERROR,
    }
}
