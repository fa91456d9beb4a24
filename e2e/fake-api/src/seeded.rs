//! What tests of random histories share.

use std::ops::Range;

/// As many as `SUBLET_SEEDS` says, or else the usual number.
pub fn seeds(usual: u64) -> Range<u64> {
    0..std::env::var("SUBLET_SEEDS").ok().and_then(|count| count.parse().ok()).unwrap_or(usual)
}

/// What has happened under one seed. A panic prints it, whether that is in the test or in what it tests.
pub struct Trace {
    seed: u64,
    lines: Vec<String>,
}

impl Trace {
    pub fn new(seed: u64) -> Self {
        Self { seed, lines: Vec::new() }
    }

    pub fn note(&mut self, line: impl Into<String>) {
        self.lines.push(line.into());
    }
}

impl Drop for Trace {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("The history of seed {}:\n{}", self.seed, self.lines.join("\n"));
        }
    }
}
