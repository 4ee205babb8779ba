//! Refuses a gRPC request that has too many parts, before it is decoded.
//!
//! A *part* is a nested message or an element of a list. A limit on a request's bytes is not enough, because a part of
//! two bytes on the wire can take a hundred in memory.

use std::collections::HashMap;
use std::marker::PhantomData;
use std::sync::LazyLock;

use bytes::Buf;
use prost::encoding::{DecodeContext, WireType, decode_key, decode_varint, skip_field};
use prost::{Message, Name};
use prost_types::field_descriptor_proto::{Label, Type};
use prost_types::{DescriptorProto, FileDescriptorSet};
use tonic::Status;
use tonic::codec::{Codec, DecodeBuf, Decoder};
use tonic_prost::ProstEncoder;

use crate::{DESCRIPTORS, limits};

/// A part takes at least this much on the wire: one byte for its field key and one for its length.
const MIN_PART_BYTES: usize = 2;
/// This many bytes of a packed list of numbers count as one part, because once decoded they can take about as much
/// memory as a part.
const PACKED_BYTES_PER_PART: usize = 8;

/// The descriptors of one protocol's messages, by their full names with a leading dot.
pub struct MessageTypes(HashMap<String, DescriptorProto>);

impl MessageTypes {
    /// Takes an encoded `FileDescriptorSet` that is built in. No message in it may contain itself, so that the
    /// recursion of `count_parts` is bounded.
    pub fn new(descriptors: &[u8]) -> Self {
        let mut by_name = HashMap::new();
        for file in FileDescriptorSet::decode(descriptors).expect("the descriptors are built in").file {
            for message in &file.message_type {
                by_name.insert(format!(".{}.{}", file.package(), message.name()), message.clone());
            }
        }
        Self(by_name)
    }
}

/// A set of gRPC services: the public API, or the calls between nodes.
pub trait Protocol: 'static {
    /// Returns true if the message of this name is one that a server receives.
    fn is_request(name: &str) -> bool;

    fn message_types() -> &'static MessageTypes;
}

/// The [`Protocol`] that clients speak.
pub struct PublicApi;

impl Protocol for PublicApi {
    fn is_request(name: &str) -> bool {
        name.ends_with("Request")
    }

    fn message_types() -> &'static MessageTypes {
        static TYPES: LazyLock<MessageTypes> = LazyLock::new(|| MessageTypes::new(DESCRIPTORS));
        &TYPES
    }
}

/// Counts the parts in `bytes`, an encoded message of the type `full_name`, at every depth. Returns `None` if the
/// message is malformed or its type is unknown.
fn count_parts(types: &MessageTypes, full_name: &str, mut bytes: &[u8]) -> Option<usize> {
    let fields = &types.0.get(full_name)?.field;
    let mut parts = 0;
    while !bytes.is_empty() {
        let (tag, wire_type) = decode_key(&mut bytes).ok()?;
        let known_field = fields.iter().find(|field| field.number() == tag as i32);
        let (Some(field), WireType::LengthDelimited) = (known_field, wire_type) else {
            // Unknown fields and single numbers are not counted.
            skip_field(wire_type, tag, &mut bytes, DecodeContext::default()).ok()?;
            continue;
        };
        let len = decode_varint(&mut bytes).ok()? as usize;
        let content = bytes.split_off(..len)?;
        parts += match field.r#type() {
            Type::Message => 1 + count_parts(types, field.type_name(), content)?,
            Type::String | Type::Bytes if field.label() == Label::Repeated => 1,
            Type::String | Type::Bytes => 0,
            _ => len / PACKED_BYTES_PER_PART,
        };
    }
    Some(parts)
}

/// The gRPC codec of every call, which encodes a `T` and decodes a `U`. It counts a request's parts before decoding it.
pub struct Bounded<T, U, P>(PhantomData<fn(T, P) -> U>);

/// The codec that the generated code of the public API uses.
pub type PublicCodec<T, U> = Bounded<T, U, PublicApi>;

impl<T, U, P> Default for Bounded<T, U, P> {
    fn default() -> Self {
        Self(PhantomData)
    }
}

impl<T: Message + 'static, U: Name + Default + 'static, P: Protocol> Codec for Bounded<T, U, P> {
    type Encode = T;
    type Decode = U;
    type Encoder = ProstEncoder<T>;
    type Decoder = Self;

    fn encoder(&mut self) -> Self::Encoder {
        ProstEncoder::new(Default::default())
    }

    fn decoder(&mut self) -> Self {
        Self::default()
    }
}

impl<T, U: Name + Default, P: Protocol> Decoder for Bounded<T, U, P> {
    type Item = U;
    type Error = Status;

    fn decode(&mut self, input: &mut DecodeBuf<'_>) -> Result<Option<U>, Status> {
        let bytes = input.copy_to_bytes(input.remaining());
        let malformed = || Status::from(crate::Error::invalid(format!("those bytes are not a valid {}", U::NAME)));
        let could_have_too_many_parts = bytes.len() > MIN_PART_BYTES * limits::REQUEST_PARTS;
        if could_have_too_many_parts && P::is_request(U::NAME) {
            let parts =
                count_parts(P::message_types(), &format!(".{}", U::full_name()), &bytes).ok_or_else(malformed)?;
            limits::check_parts(parts)?;
        }
        U::decode(bytes).map(Some).map_err(|_| malformed())
    }
}
