//! Real S3, from `dev/s3`. Whatever uses it is given keys and an endpoint, and so looks nowhere else for them.

use std::process::{Command, Stdio};

use rustix::process::Signal;

use super::*;

pub const S3_STORE: &str = "s3://weirgate/some/tables";

pub struct S3 {
    launcher: Process,
    pub address: String,
    variables: Vec<(String, String)>,
}

impl S3 {
    pub fn start() -> Self {
        let mut launcher =
            Process::start(Command::new(project_root().join("dev/s3")).arg(own_host()).stdin(Stdio::null()));
        let line = wait_for("S3 to start", || {
            assert!(!launcher.has_ended(), "dev/s3 failed");
            launcher.stdout().strip_suffix('\n').map(String::from)
        });
        let variables: Vec<(String, String)> = line
            .split(' ')
            .filter_map(|pair| pair.split_once('='))
            .map(|(name, value)| (name.into(), value.into()))
            .collect();
        Self { launcher, address: variables[0].1.replace("http://", ""), variables }
    }

    /// Points a command at it, by way of `address`.
    pub fn give_to<'a>(&self, command: &'a mut Command, address: &str) -> &'a mut Command {
        std::env::vars()
            .filter(|(name, _)| name.starts_with("AWS_"))
            .for_each(|(name, _)| _ = command.env_remove(name));
        command.envs(self.variables.clone()).env("AWS_ENDPOINT_URL", format!("http://{address}")).env("NO_PROXY", "*")
    }

    /// The URLs of the segments' files, in order.
    pub fn files(&self) -> Vec<String> {
        let login = format!("{}:{}", self.variables[1].1, self.variables[2].1);
        let mut curl = Command::new("curl");
        curl.args([
            "-fsS",
            "--noproxy",
            "*",
            "--aws-sigv4",
            "aws:amz:us-east-1:s3",
            "-H",
            "x-amz-content-sha256: UNSIGNED-PAYLOAD",
            "-u",
            &login,
        ]);
        let listing = Process::start(curl.arg(format!("http://{}/weirgate", self.address))).wait().ok().stdout;
        let keys = listing.split("<Key>").skip(1).filter_map(|rest| Some(rest.split_once('<')?.0));
        let mut files: Vec<_> =
            keys.filter(|key| key.contains("-g")).map(|key| format!("s3://weirgate/{key}")).collect();
        files.sort();
        files
    }
}

impl Drop for S3 {
    fn drop(&mut self) {
        self.launcher.signal(Signal::TERM);
        let _ = self.launcher.child.wait();
    }
}
