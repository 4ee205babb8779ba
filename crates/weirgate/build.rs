//! Lists the console's files for `web.rs` to embed, and turns on the features that need a recent glibc.

use std::error::Error;
use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

const CONSOLE_FOLDER: &str = "../../console/static";
const CONSOLE_FILE_ENDINGS: [&str; 4] = [".html", ".js", ".css", ".svg"];

/// From this version on, glibc can load packed relocations.
const GLIBC_WITH_PACKED_RELOCATIONS: [u32; 2] = [2, 36];
/// From this version on, glibc has `pthread_cond_clockwait`, which `timed_wait.rs` calls.
const GLIBC_WITH_CLOCKWAIT: [u32; 2] = [2, 30];

fn main() -> Result<(), Box<dyn Error>> {
    // Unpacked, the binary's relocations are 7 MiB that every process must read at its start and then keeps in memory.
    if has_glibc(GLIBC_WITH_PACKED_RELOCATIONS) {
        println!("cargo::rustc-link-arg-bins=-Wl,-z,pack-relative-relocs");
    }
    println!("cargo::rustc-check-cfg=cfg(has_clockwait)");
    if has_glibc(GLIBC_WITH_CLOCKWAIT) {
        println!("cargo::rustc-cfg=has_clockwait");
    }
    write_list_of_console_files()
}

/// Returns true if the target is known to have glibc of version `minimum` or later.
fn has_glibc(minimum: [u32; 2]) -> bool {
    glibc_version().is_some_and(|version| version.as_slice() >= minimum.as_slice())
}

/// Returns the build machine's glibc version, such as `[2, 36]`.
///
/// Returns `None` when cross-compiling, because the build machine then says nothing about the target.
fn glibc_version() -> Option<Vec<u32>> {
    let target = env::var("TARGET").ok()?;
    let is_native_build = env::var("HOST").is_ok_and(|host| host == target);
    if !is_native_build || !target.ends_with("linux-gnu") {
        return None;
    }
    let output = Command::new("getconf").arg("GNU_LIBC_VERSION").output().ok()?;
    let stdout = String::from_utf8(output.stdout).ok()?;
    let version = stdout.trim().strip_prefix("glibc ")?;
    version.split('.').map(|part| part.parse().ok()).collect()
}

/// Writes `console.rs` into `OUT_DIR`. It holds one Rust expression: a slice of each console file's name and content.
fn write_list_of_console_files() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed={CONSOLE_FOLDER}");
    let mut entries = Vec::new();
    for file in fs::read_dir(CONSOLE_FOLDER)? {
        let name = file?.file_name().to_string_lossy().into_owned();
        if CONSOLE_FILE_ENDINGS.iter().any(|ending| name.ends_with(ending)) {
            entries.push(format!(
                r#"({name:?}, include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/{CONSOLE_FOLDER}/{name}")))"#
            ));
        }
    }
    entries.sort();
    let path = PathBuf::from(env::var("OUT_DIR")?).join("console.rs");
    fs::write(path, format!("&[{}]", entries.join(",\n")))?;
    Ok(())
}
