//! Refuses a request with too many parts before it is decoded: two bytes on the wire can take a hundred in memory.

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

/// By name. None of them holds itself, which bounds the depth of a count.
static MESSAGES: LazyLock<HashMap<String, DescriptorProto>> = LazyLock::new(|| {
    let files = FileDescriptorSet::decode(DESCRIPTORS).expect("the descriptors are built in").file;
    files.into_iter().flat_map(|file| file.message_type).map(|message| (message.name().into(), message)).collect()
});

/// The messages within a message. A list of numbers counts for about the memory that it takes.
/// `None` if it is malformed.
fn count_parts(name: &str, mut bytes: &[u8]) -> Option<usize> {
    let (fields, mut parts) = (&MESSAGES.get(name)?.field, 0);
    while !bytes.is_empty() {
        let (tag, wire_type) = decode_key(&mut bytes).ok()?;
        let field = fields.iter().find(|field| field.number() == tag as i32);
        let Some(field) = field.filter(|_| wire_type == WireType::LengthDelimited) else {
            skip_field(wire_type, tag, &mut bytes, DecodeContext::default()).ok()?;
            continue;
        };
        let len = decode_varint(&mut bytes).ok()? as usize;
        let content = bytes.split_off(..len)?;
        parts += match (field.r#type(), field.label()) {
            (Type::Message, _) => 1 + count_parts(field.type_name().rsplit('.').next()?, content)?,
            (Type::String | Type::Bytes, label) => usize::from(label == Label::Repeated),
            _ => len / 8,
        };
    }
    Some(parts)
}

/// This is the gRPC codec of every call. It counts the parts of a request before it decodes them.
pub struct Bounded<T, U>(PhantomData<fn(T) -> U>);

impl<T, U> Default for Bounded<T, U> {
    fn default() -> Self {
        Self(PhantomData)
    }
}

impl<T: Message + 'static, U: Name + Default + 'static> Codec for Bounded<T, U> {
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

impl<T, U: Name + Default> Decoder for Bounded<T, U> {
    type Item = U;
    type Error = Status;

    fn decode(&mut self, input: &mut DecodeBuf<'_>) -> Result<Option<U>, Status> {
        let bytes = input.copy_to_bytes(input.remaining());
        let malformed = || Status::from(crate::Error::invalid(format!("those bytes are not a {}", U::NAME)));
        if bytes.len() > 2 * limits::REQUEST_PARTS && U::NAME.ends_with("Request") {
            limits::check_parts(count_parts(U::NAME, &bytes).ok_or_else(malformed)?)?;
        }
        U::decode(bytes).map(Some).map_err(|_| malformed())
    }
}
