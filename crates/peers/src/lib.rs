//! This crate is the protocol between nodes, generated from its .proto files. It is not part of the public API, but
//! nodes upgrade one at a time, so neighbouring releases must agree on its bytes.

use std::sync::LazyLock;

use prost::Name;
use weirgate_api::{Bounded, MessageTypes, Protocol};

tonic::include_proto!("weirgate.v1.peers");

/// An encoded `FileDescriptorSet` of the calls between nodes, with the public files that they import.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));

/// The [`Protocol`] that nodes speak to each other.
struct BetweenNodes;

impl Protocol for BetweenNodes {
    fn is_request(name: &str) -> bool {
        name.ends_with("Request") || [ReplicaRead::NAME, ReplicaCommand::NAME].contains(&name)
    }

    fn message_types() -> &'static MessageTypes {
        static TYPES: LazyLock<MessageTypes> = LazyLock::new(|| MessageTypes::new(DESCRIPTORS));
        &TYPES
    }
}

type PeerCodec<T, U> = Bounded<T, U, BetweenNodes>;
