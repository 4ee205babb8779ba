//! Runs the commands of the manual. Each page's `sh` blocks are one script, with a server of its own.

use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};

use crate::harness::*;

#[test]
fn the_manual_s_commands_work() {
    if !machine_can("python3 -V && jq -V && curl -V && bash -c :") {
        return;
    }
    let mut missing = ["grpcurl ", "node ", "php "].to_vec();
    missing.retain(|tool| !machine_can(&format!("command -v {tool}")));
    let pages = fs::read_dir(project_root().join("docs"))
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .chain([project_root().join("README.md")]);
    let mut commands = 0;
    for page in pages {
        let (site, text) = (Site::with_server(), fs::read_to_string(&page).unwrap());
        let address = site.address.as_ref().unwrap();
        let blocks = text.split("```sh\n").skip(1).map(|rest| rest.split("```").next().unwrap());
        // These build, test or serve, which this test has done in its own way.
        let is_run = |line: &&str| {
            !["cargo ", "bench/run", "weirgate serve", "WEIRGATE_"].iter().any(|start| line.starts_with(start))
        };
        let script = blocks
            .filter(|block| !missing.iter().any(|tool| block.contains(tool)))
            .flat_map(str::lines)
            .filter(is_run)
            .collect::<Vec<_>>()
            .join("\n")
            .replace("127.0.0.1:7420", address);
        commands += script.matches("weirgate ").count();

        fs::create_dir(site.path("page")).unwrap();
        std::os::unix::fs::symlink(project_root().join("examples"), site.path("page/examples")).unwrap();
        let path = format!("{}:{}", Path::new(BINARY).parent().unwrap().display(), std::env::var("PATH").unwrap());
        let mut shell = Command::new("bash");
        shell.args(["-exo", "pipefail", "-c", &script]).current_dir(site.path("page")).stdin(Stdio::null());
        let output = Process::start(shell.env("PATH", path).env("WEIRGATE_SERVER", address)).wait();
        assert_eq!(output.code, Some(0), "{}:\n{}", page.display(), output.stderr);
    }
    assert!(commands > 20, "only {commands} commands were found");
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
    for command in ["", "serve", "stream", "produce", "consume", "work", "group", "cursor", "lag"] {
        assert!(
            Site::without_server().run(&format!("{command} --help")).ok().stdout.contains("Examples:\n  weirgate "),
            "{command}"
        );
    }
}
