//! Compiles the .proto files with protox, so that a build needs no protoc.

use std::path::PathBuf;

use prost::Message;

/// These also go between nodes, inside questions and their answers.
const ALSO_JSON: [&str; 8] =
    ["Consumer", "Cursor", "GroupPartition", "KeyStatus", "Pace", "Progress", "Seek", "Truncation"];
/// Their field `records` is not generated: see `src/records.rs`.
const WITH_RECORDS: [&str; 3] = ["Grant", "ProduceRequest", "SubscribeResponse"];

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    let files = ["streams", "groups", "cursors", "nodes", "tables"].map(|name| format!("weirgate/v1/{name}.proto"));
    let mut all = protox::compile(files, ["proto"])?;
    let folder = PathBuf::from(std::env::var("OUT_DIR")?);
    std::fs::write(folder.join("descriptors.bin"), all.encode_to_vec())?;
    let mut messages = tonic_prost_build::Config::new();
    messages.enable_type_names();
    for name in ALSO_JSON {
        messages.message_attribute(
            format!(".weirgate.v1.{name}"),
            "#[derive(serde::Serialize, serde::Deserialize)] #[serde(default)]",
        );
    }
    let (mut rests, mut aliases) = (all.file[0].clone(), String::new());
    rests.clear();
    (rests.package, rests.syntax) = (Some("weirgate.v1.rest".into()), Some("proto3".into()));
    for name in WITH_RECORDS {
        let mut rest = all
            .file
            .iter()
            .flat_map(|file| &file.message_type)
            .find(|message| message.name() == name)
            .ok_or(name)?
            .clone();
        let tag = rest.field.extract_if(.., |field| field.name() == "records").next().ok_or(name)?.number();
        aliases += &format!("pub type {name} = crate::WithRecords<rest::{name}, {tag}>;\n");
        messages.extern_path(format!(".weirgate.v1.{name}"), format!("crate::{name}"));
        rests.message_type.push(rest);
    }
    all.file.push(rests);
    std::fs::write(folder.join("with_records.rs"), aliases)?;
    let services = tonic_prost_build::configure().bytes(".").codec_path("crate::codec::Bounded");
    services.compile_fds_with_config(all, messages)?;
    Ok(())
}
