//! Runs libFuzzer on the target that the variable `FUZZ_TARGET` names. `fuzz/run` builds and starts this program.
#![no_main]

use std::sync::LazyLock;

use weirgate_fuzz::{TARGETS, Target, as_case, cases};

struct NamedTarget {
    name: &'static str,
    run: Target,
}

/// The target that `FUZZ_TARGET` names.
static CHOSEN: LazyLock<NamedTarget> = LazyLock::new(|| {
    let wanted = std::env::var("FUZZ_TARGET").unwrap_or_default();
    let found = TARGETS.into_iter().find(|(name, _)| *name == wanted);
    let (name, run) = found.expect("FUZZ_TARGET must name a file of fuzz/cases");
    NamedTarget { name, run }
});

/// A guard that prints its input, as a line for `fuzz/cases`, if it is dropped during a panic.
struct PrintOnPanic<'a> {
    input: &'a [u8],
}

libfuzzer_sys::fuzz_target!(
    init: {
        for (number, case) in cases(CHOSEN.name).iter().enumerate() {
            std::fs::write(format!("corpus/case-{number}"), case).expect("there is a folder named corpus");
        }
        // Remove libFuzzer's own panic hook. It aborts at once, before `PrintOnPanic` could print the input.
        let _ = std::panic::take_hook();
    },
    |bytes: &[u8]| {
        let _guard = PrintOnPanic { input: bytes };
        (CHOSEN.run)(bytes);
    }
);

impl Drop for PrintOnPanic<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("Fix it, and add this line to fuzz/cases/{}.txt:\n{}", CHOSEN.name, as_case(self.input));
        }
    }
}
