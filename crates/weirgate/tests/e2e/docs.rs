//! Runs the commands of the manual. Each page's `sh` blocks are one script, with a server of its own.

use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};

use crate::harness::*;

/// Gives the number of weirgate commands that it ran.
pub fn run_page(site: &Site, page: &Path, path: &str, missing: &[&str]) -> usize {
    let (address, text) = (site.address.as_ref().unwrap(), fs::read_to_string(page).unwrap());
    let blocks = text.split("```sh\n").skip(1).map(|rest| rest.split("```").next().unwrap());
    // These build, test or serve, which the tests do in their own way. A server with tokens is the page's own.
    let is_run = |line: &&str| {
        let starts = ["cargo ", "bench/run", "dev/", "weirgate serve", "WEIRGATE_"];
        line.contains("--tokens") || !starts.iter().any(|start| line.starts_with(start))
    };
    let lines =
        blocks.filter(|block| !missing.iter().any(|tool| block.contains(tool))).flat_map(str::lines).filter(is_run);
    let script = Vec::from_iter(["trap 'jobs -p | xargs -r kill' EXIT"].into_iter().chain(lines)).join("\n");
    let (script, host) = (script.replace("127.0.0.1:7420", address), own_host());
    let script =
        script.replace("DNS:localhost", &format!("IP:{host}")).replace("localhost:7421", &format!("{host}:7421"));
    let script = script.replace("127.0.0.1:9092", site.kafka.as_ref().map_or("", |kafka| &kafka.address));

    fs::create_dir(site.path("page")).unwrap();
    for folder in ["examples", "dev"] {
        std::os::unix::fs::symlink(project_root().join(folder), site.path("page").join(folder)).unwrap();
    }
    let mut shell = Command::new("bash");
    shell.args(["-exo", "pipefail", "-c", &script]).current_dir(site.path("page")).stdin(Stdio::null());
    let output = Process::start(shell.env("PATH", path).env("WEIRGATE_SERVER", address)).wait();
    assert_eq!(output.code, Some(0), "{}:\n{}", page.display(), output.stderr);
    script.matches("weirgate ").count()
}

#[test]
fn the_manual_s_commands_work() {
    if !machine_can("python3 -V && jq -V && curl -V && bash -c :") {
        return;
    }
    let mut missing = ["grpcurl ", "node ", "php ", "openssl "].to_vec();
    missing.retain(|tool| !machine_can(&format!("command -v {tool}")));
    let pages = fs::read_dir(project_root().join("docs")).unwrap().map(|entry| entry.unwrap().path());
    let needs_services =
        |page: &Path| ["kafka.md", "debezium.md", "formats.md"].iter().any(|name| page.ends_with(name));
    let pages = pages
        .filter(|page| page.extension().unwrap() == "md" && !needs_services(page))
        .chain([project_root().join("README.md")]);
    let commands: usize = pages.map(|page| run_page(&Site::embedded(), &page, &path_with_weirgate(), &missing)).sum();
    assert!(commands > 20, "only {commands} commands were found");
}

#[test]
fn every_link_leads_somewhere() {
    let pages = fs::read_dir(project_root().join("docs")).unwrap().map(|entry| entry.unwrap().path());
    let top_pages =
        ["README.md", "ARCHITECTURE.md", "CHANGELOG.md", "CONTRIBUTING.md"].map(|name| project_root().join(name));
    for page in pages.filter(|page| page.extension().unwrap() == "md").chain(top_pages) {
        let text = fs::read_to_string(&page).unwrap();
        for link in
            text.split("](").skip(1).filter_map(|rest| rest.split(')').next()).filter(|link| !link.starts_with("http"))
        {
            let (file, heading) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let anchor = |line: &str| {
                line.trim_start_matches(['#', ' ']).to_lowercase().replace(' ', "-").replace([',', '\'', '`'], "")
            };
            let has_heading = || {
                fs::read_to_string(&target)
                    .unwrap()
                    .lines()
                    .any(|line| line.starts_with('#') && anchor(line) == heading)
            };
            assert!(target.exists() && (heading.is_empty() || has_heading()), "{}: {link}", page.display());
        }
    }
}

#[test]
fn every_reason_is_documented() {
    let page = fs::read_to_string(project_root().join("docs/api.md")).unwrap();
    for reason in weirgate_api::Reason::ALL {
        assert!(page.contains(&format!("| `{}` | {} |", reason.name(), reason.http_status())), "{reason:?}");
    }
}

#[test]
fn help_has_examples() {
    for command in [
        "", "serve", "doctor", "nodes", "stream", "produce", "consume", "work", "group", "cursor", "lag", "table",
        "sql", "get",
    ] {
        assert!(
            Site::without_server().run(&format!("{command} --help")).ok().stdout.contains("Examples:\n  weirgate "),
            "{command}"
        );
    }
}
