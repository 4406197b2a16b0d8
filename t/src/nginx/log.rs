//! A clean error log as an assertion.

/// The lines that a test has declared. In a pattern, `*` stands for any text.
#[derive(Default)]
pub(super) struct Declared {
    pub(super) required: Vec<String>,
    pub(super) allowed: Vec<String>,
    pub(super) killed_workers: Vec<u32>,
}

impl Declared {
    /// Everything in `log` that fails the test.
    pub(super) fn complaints(&self, log: &str) -> Vec<String> {
        let unexpected =
            log.lines().filter(|line| !self.accepts(line)).map(|line| format!("unexpected: {line}"));
        let missing = self
            .required
            .iter()
            .filter(|pattern| !log.lines().any(|line| matches(pattern, line)))
            .map(|pattern| format!("missing: {pattern}"));
        unexpected.chain(missing).collect()
    }

    fn accepts(&self, line: &str) -> bool {
        match level(line) {
            Some("debug" | "info" | "notice") => true,
            // Workers have the log as their stderr: this is a panic, a sanitizer, or a forged line.
            None => false,
            // No pattern excuses a crash.
            Some(_) if matches("worker process * exited ", line) => self
                .killed_workers
                .iter()
                .any(|pid| line.ends_with(&format!("worker process {pid} exited on signal 9"))),
            Some(_) => self.required.iter().chain(&self.allowed).any(|pattern| matches(pattern, line)),
        }
    }
}

/// The level in `2026/01/31 12:00:00 [warn] 7#7: text`.
fn level(line: &str) -> Option<&str> {
    line.split(' ').nth(2)?.strip_prefix('[')?.strip_suffix(']')
}

pub(super) fn matches(pattern: &str, line: &str) -> bool {
    pattern.split('*').try_fold(line, |rest, piece| Some(rest.split_once(piece)?.1)).is_some()
}

#[cfg(test)]
mod tests {
    use super::*;

    const WARNING: &str = "2026/01/31 12:00:00 [warn] 7#7: *1 mcp_router: unknown tool";
    const CRASH: &str = "2026/01/31 12:00:00 [alert] 6#6: worker process 7 exited on signal 11";

    #[test]
    fn a_warning_must_be_declared() {
        assert_eq!(Declared::default().complaints(WARNING).len(), 1);
        let declared = Declared { required: vec!["[warn]*unknown tool".into()], ..Declared::default() };
        assert!(declared.complaints(WARNING).is_empty());
        assert_eq!(declared.complaints(""), ["missing: [warn]*unknown tool"]);
    }

    #[test]
    fn no_pattern_excuses_a_crash_or_a_sanitizer() {
        let declared = Declared { allowed: vec!["*".into()], killed_workers: vec![7], ..Declared::default() };
        assert_eq!(declared.complaints(CRASH).len(), 1);
        assert_eq!(declared.complaints("==7==ERROR: AddressSanitizer: heap-use-after-free").len(), 1);
    }
}
