//! This crate is the protocol between nodes, generated from its .proto files. It is not part of the public API, but
//! nodes upgrade one at a time, so neighbouring releases must agree on its bytes.

tonic::include_proto!("weirgate.v1.peers");

/// An encoded `FileDescriptorSet` of the calls between nodes, with the public files that they import.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));
