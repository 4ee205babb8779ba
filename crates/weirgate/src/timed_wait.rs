//! Puts librdkafka's waits on the monotonic clock.
//!
//! Its threads sleep until a time of day. Were the clock set back, its timers would stop for as long, and a new producer
//! would send nothing. It has no setting for this, but all its timed waits make one call, which is linked to this one
//! in place of glibc's.
#![allow(unsafe_code, reason = "FFI")]

use std::ffi::c_int;
use std::time::{Duration, SystemTime};

use libc::{CLOCK_MONOTONIC, ETIMEDOUT, clockid_t, pthread_cond_t, pthread_mutex_t, timespec};

/// The clock may also be set between librdkafka's look at it and this one. A wait that ends early is made again.
const LONGEST_WAIT: Duration = Duration::from_secs(1);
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

fn duration(time: &timespec) -> Duration {
    Duration::new(time.tv_sec.max(0) as u64, time.tv_nsec as u32)
}

/// # Safety
/// As for C's function: all three are live, and the caller holds the mutex.
#[unsafe(no_mangle)]
unsafe extern "C" fn cnd_timedwait(
    condition: *mut pthread_cond_t,
    mutex: *mut pthread_mutex_t,
    deadline: &timespec,
) -> c_int {
    let left = duration(deadline).saturating_sub(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default());
    let mut time = *deadline;
    // SAFETY: as the caller promises. In glibc, C's conditions and mutexes are those of pthreads.
    let code = unsafe {
        libc::clock_gettime(CLOCK_MONOTONIC, &mut time);
        let until = duration(&time) + left.min(LONGEST_WAIT);
        (time.tv_sec, time.tv_nsec) = (until.as_secs() as _, until.subsec_nanos() as _);
        pthread_cond_clockwait(condition, mutex, CLOCK_MONOTONIC, &time)
    };
    match code {
        0 => THRD_SUCCESS,
        ETIMEDOUT => THRD_TIMEDOUT,
        _ => THRD_ERROR,
    }
}
