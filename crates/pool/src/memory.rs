//! Measures a worker with its children, since the command is often a script that starts the real one.

use std::fs;

const MOST_PROCESSES: usize = 256;

/// Resident bytes.
pub fn of_tree(root: u32) -> u64 {
    let (mut processes, mut pages) = (vec![root.to_string()], 0);
    for _ in 0..MOST_PROCESSES {
        let Some(process) = processes.pop() else { break };
        let sizes = fs::read_to_string(format!("/proc/{process}/statm")).unwrap_or_default();
        pages += sizes.split(' ').nth(1).and_then(|pages| pages.parse().ok()).unwrap_or(0);
        for thread in fs::read_dir(format!("/proc/{process}/task")).into_iter().flatten().flatten() {
            let children = fs::read_to_string(thread.path().join("children")).unwrap_or_default();
            processes.extend(children.split_whitespace().map(String::from));
        }
    }
    pages * rustix::param::page_size() as u64
}
