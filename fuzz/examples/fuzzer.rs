//! libFuzzer on the target that FUZZ_TARGET names. `fuzz/run` builds and starts it.
#![no_main]

use std::sync::LazyLock;

use weirgate_fuzz::{TARGETS, Target, as_case, cases};

static CHOSEN: LazyLock<(&str, Target)> = LazyLock::new(|| {
    let name = std::env::var("FUZZ_TARGET").unwrap_or_default();
    *TARGETS.iter().find(|(known, _)| *known == name).expect("FUZZ_TARGET must name a file of fuzz/cases")
});

struct Input<'a>(&'a [u8]);

libfuzzer_sys::fuzz_target!(
    init: {
        for (number, case) in cases(CHOSEN.0).iter().enumerate() {
            std::fs::write(format!("corpus/case-{number}"), case).expect("there is a folder named corpus");
        }
        // libFuzzer's own hook aborts at once, and the input must be shown first.
        let _ = std::panic::take_hook();
    },
    |bytes: &[u8]| {
        let _shown_at_a_panic = Input(bytes);
        (CHOSEN.1)(bytes);
    }
);

impl Drop for Input<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("Fix it, and add this line to fuzz/cases/{}.txt:\n{}", CHOSEN.0, as_case(self.0));
        }
    }
}
