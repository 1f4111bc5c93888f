//! Counting one program's own instructions in callgrind's output.

use std::path::Path;
use std::process::Command;

#[derive(Debug, Default, PartialEq)]
pub struct Instructions {
    /// In the program's own code.
    pub own: u64,
    /// In the calls that it makes to the C library, such as `memcpy`.
    pub libc: u64,
}

/// Runs `program` with the arguments that are added.
pub fn command(program: &Path, output: &Path) -> Command {
    let mut command = Command::new("valgrind");
    // It runs one thread at a time, and a spinning one would otherwise starve the rest.
    command.args(["--tool=callgrind", "--quiet", "--fair-sched=yes", "--compress-strings=no"]);
    // `verbs-watch.c` turns both on.
    command.args(["--instr-atstart=no", "--collect-atstart=no"]);
    command.arg(format!("--callgrind-out-file={}", output.display())).arg(program);
    command
}

pub fn parse(profile: &str, program: &Path) -> Instructions {
    let mut counted = Instructions::default();
    let (mut is_own, mut callee, mut is_call) = (false, "", false);
    for line in profile.lines() {
        if let Some(object) = line.strip_prefix("ob=") {
            is_own = Path::new(object) == program;
        } else if let Some(object) = line.strip_prefix("cob=") {
            callee = object;
        } else if line.starts_with("calls=") {
            is_call = true;
        } else if line.starts_with(|first: char| first.is_ascii_digit() || "+-*".contains(first)) {
            let cost = line.split(' ').nth(1).and_then(|cost| cost.parse().ok()).unwrap_or(0);
            // The line after `calls=` has the callee's cost, and all that it called in turn.
            match (is_own, is_call) {
                (true, false) => counted.own += cost,
                (true, true) if callee.contains("/libc.so") => counted.libc += cost,
                _ => {}
            }
            (callee, is_call) = ("", false);
        }
    }
    counted
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_programs_own_lines_count_and_no_call_counts_twice() {
        let profile = "events: Ir\nsummary: 9999\n\nob=/bin/it\nfn=poll\n0 100\n\
            cfn=inner\ncalls=2 0\n0 20\n\
            cob=/lib/libc.so.6\ncfn=memcpy\ncalls=1 5\n* 7\n+1 3\n\
            cob=/lib/librxe.so\ncfn=post\ncalls=1 5\n* 500\n\n\
            fn=inner\n0 20\n\nob=/lib/libc.so.6\nfn=memcpy\n5 7\n\ntotals: 9999\n";
        assert_eq!(parse(profile, Path::new("/bin/it")), Instructions { own: 123, libc: 7 });
    }
}
