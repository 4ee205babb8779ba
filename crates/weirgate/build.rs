//! Lists the console's files, for `web.rs` to build in.

use std::path::PathBuf;
use std::{env, fs};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let (folder, mut rows) = ("../../console/static", Vec::new());
    println!("cargo::rerun-if-changed={folder}");
    for entry in fs::read_dir(folder)? {
        let name = entry?.file_name().to_string_lossy().into_owned();
        if [".html", ".js", ".css", ".svg"].iter().any(|ending| name.ends_with(ending)) {
            rows.push(format!(r#"({name:?}, include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/{folder}/{name}")))"#));
        }
    }
    rows.sort();
    Ok(fs::write(PathBuf::from(env::var("OUT_DIR")?).join("console.rs"), format!("&[{}]", rows.join(",\n")))?)
}
