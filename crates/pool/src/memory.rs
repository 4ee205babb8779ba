//! Measures a worker's memory. Its children count too, since the command is often a script that starts the real worker.

use std::fs;

/// A measurement stops after this many processes, so that its cost is bounded.
const MAX_PROCESSES: usize = 256;

/// Returns the resident memory of the process with id `root` and its descendants. A process that has ended counts as 0.
pub fn resident_bytes_of_tree(root: u32) -> u64 {
    let mut unvisited = vec![root.to_string()];
    let mut pages = 0;
    for _ in 0..MAX_PROCESSES {
        let Some(pid) = unvisited.pop() else { break };
        pages += resident_pages(&pid);
        push_children(&pid, &mut unvisited);
    }
    pages * rustix::param::page_size() as u64
}

/// Reads the second field of the process's `statm`, which is its resident size in pages.
fn resident_pages(pid: &str) -> u64 {
    let statm = fs::read_to_string(format!("/proc/{pid}/statm")).unwrap_or_default();
    statm.split(' ').nth(1).and_then(|pages| pages.parse().ok()).unwrap_or(0)
}

/// Appends the ids of a process's children to `pids`. Linux lists each child under the thread that started it.
fn push_children(pid: &str, pids: &mut Vec<String>) {
    let Ok(threads) = fs::read_dir(format!("/proc/{pid}/task")) else { return };
    for thread in threads.flatten() {
        let children = fs::read_to_string(thread.path().join("children")).unwrap_or_default();
        pids.extend(children.split_whitespace().map(String::from));
    }
}
