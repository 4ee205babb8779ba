//! Compiles the .proto files with protox, so that a build needs no protoc.

use std::path::PathBuf;

use prost::Message;

/// These messages get serde derives, because nodes also send them to each other as JSON, inside shard requests and
/// their replies.
const MESSAGES_WITH_SERDE: [&str; 8] =
    ["Consumer", "Cursor", "GroupPartition", "KeyStatus", "Pace", "Progress", "Seek", "Truncation"];
/// These messages keep their field `records` encoded, so that field is not generated. A copy of each message without
/// the field is generated in the package `weirgate.v1.rest`, and the message's own name becomes an alias of
/// `WithRecords` around that copy. See `src/records/with_records.rs`.
const MESSAGES_WITH_RECORDS: [&str; 3] = ["Grant", "ProduceRequest", "SubscribeResponse"];

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    let files = ["streams", "groups", "cursors", "nodes", "tables"].map(|name| format!("weirgate/v1/{name}.proto"));
    let mut descriptors = protox::compile(files, ["proto"])?;
    let out_dir = PathBuf::from(std::env::var("OUT_DIR")?);
    // The descriptors are saved before the `rest` package is added, because that is no part of the API.
    std::fs::write(out_dir.join("descriptors.bin"), descriptors.encode_to_vec())?;

    let mut config = tonic_prost_build::Config::new();
    config.enable_type_names();
    for name in MESSAGES_WITH_SERDE {
        config.message_attribute(
            format!(".weirgate.v1.{name}"),
            "#[derive(serde::Serialize, serde::Deserialize)] #[serde(default)]",
        );
    }

    // This makes an empty file descriptor. Its type is in `prost-types`, which is not a dependency of this script.
    let mut rest_file = descriptors.file[0].clone();
    rest_file.clear();
    rest_file.package = Some("weirgate.v1.rest".into());
    rest_file.syntax = Some("proto3".into());
    let mut aliases = String::new();
    for name in MESSAGES_WITH_RECORDS {
        let mut all_messages = descriptors.file.iter().flat_map(|file| &file.message_type);
        let mut message = all_messages.find(|message| message.name() == name).ok_or(name)?.clone();
        let records_index = message.field.iter().position(|field| field.name() == "records").ok_or(name)?;
        let records_field = message.field.remove(records_index);
        let tag = records_field.number();
        aliases += &format!("pub type {name} = crate::WithRecords<rest::{name}, {tag}>;\n");
        config.extern_path(format!(".weirgate.v1.{name}"), format!("crate::{name}"));
        rest_file.message_type.push(message);
    }
    descriptors.file.push(rest_file);
    std::fs::write(out_dir.join("with_records.rs"), aliases)?;

    let services = tonic_prost_build::configure().bytes(".").codec_path("crate::codec::PublicCodec");
    services.compile_fds_with_config(descriptors, config)?;
    Ok(())
}
