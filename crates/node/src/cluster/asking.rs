//! Takes a question about some partitions to the shards that hold them, on whichever nodes those are.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::StreamExt;
use futures::future::join_all;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use weirgate_api::{Error, Reason};
use weirgate_dispatch::Millis;
use weirgate_log::{Freshness, PartitionId, StreamInfo, Usage};

use crate::error::interrupted;
use crate::shard::Owner;
use crate::{Core, Result, from_log};

/// Long enough for a node to be found dead and replaced, or for Kafka to replace a leader.
const PATIENCE: Duration = Duration::from_secs(20);

/// It is answered in a shard, for one partition at a time. The answer is sent once a later commit has counted.
/// Between nodes it is JSON, so a field that is added needs a default. Each is listed in `peers`.
pub trait Question: Serialize + DeserializeOwned + Send + Sync + 'static {
    const KIND: &'static str;
    /// Whether a second time does no harm, if the first is in doubt.
    const IS_REPEATABLE: bool = true;
    /// Whether the owner's node must first read the catalog to a fresh end.
    const NEEDS_CATALOG: bool = false;
    /// Whether it can move a floor back, which a later owner would not mirror.
    const WAITS_FOR_MIRROR: bool = false;
    /// Whether its stream may be one that has been deleted.
    const OUTLIVES_STREAM: bool = false;
    type Input: Serialize + DeserializeOwned + Clone + Send + Sync;
    type Answer: Serialize + DeserializeOwned + Send;

    /// How fresh a [`Usage`] it needs, if any.
    fn needs(&self) -> Option<Freshness> {
        None
    }

    fn answer(&self, at: At<'_>, input: Self::Input) -> Result<Self::Answer>;
}

pub struct At<'a> {
    pub owner: &'a mut Owner,
    pub now: Millis,
    pub stream: &'a StreamInfo,
    pub partition: &'a PartitionId,
    pub usage: Result<Usage>,
}

impl At<'_> {
    pub fn place(&self) -> crate::shard::Place {
        (self.stream.id, self.partition.index)
    }
}

/// A question for one shard.
#[derive(Serialize, Deserialize)]
#[serde(bound = "")]
pub struct Posed<Q: Question> {
    question: Arc<Q>,
    stream: StreamInfo,
    inputs: Vec<(u32, Q::Input)>,
}

/// An error is its reason's name, and its text.
type Sent<A> = Vec<Result<A, (String, String)>>;

/// For a question that needs nothing more of a partition.
pub fn each(partitions: impl IntoIterator<Item = u32>) -> impl Iterator<Item = (u32, ())> {
    partitions.into_iter().map(|index| (index, ()))
}

impl Core {
    /// Each partition's answer, in order of partition.
    pub(crate) async fn ask_each<Q: Question>(
        &self,
        stream: &StreamInfo,
        question: Q,
        inputs: impl IntoIterator<Item = (u32, Q::Input)>,
    ) -> Vec<(u32, Result<Q::Answer>)> {
        let (question, mut by_shard) = (Arc::new(question), BTreeMap::<_, Vec<_>>::new());
        inputs
            .into_iter()
            .for_each(|input| by_shard.entry(self.shards.index_of(stream.id, input.0)).or_default().push(input));
        let ask = |(shard, inputs): (usize, Vec<(u32, Q::Input)>)| {
            let posed = Arc::new(Posed { question: question.clone(), stream: stream.clone(), inputs });
            async move {
                let answers = self
                    .ask_shard(shard, &posed)
                    .await
                    .unwrap_or_else(|error| posed.inputs.iter().map(|_| Err(error.clone())).collect());
                posed.inputs.iter().map(|(index, _)| *index).zip(answers).collect::<Vec<_>>()
            }
        };
        let mut answers: Vec<_> = join_all(by_shard.into_iter().map(ask)).await.into_iter().flatten().collect();
        answers.sort_by_key(|(partition, _)| *partition);
        answers
    }

    /// The same, unless any fails.
    pub(crate) async fn ask<Q: Question>(
        &self,
        stream: &StreamInfo,
        question: Q,
        inputs: impl IntoIterator<Item = (u32, Q::Input)>,
    ) -> Result<Vec<Q::Answer>> {
        self.ask_each(stream, question, inputs).await.into_iter().map(|(_, answer)| answer).collect()
    }

    pub(crate) async fn ask_one<Q: Question>(
        &self,
        stream: &StreamInfo,
        partition: u32,
        question: Q,
        input: Q::Input,
    ) -> Result<Q::Answer> {
        self.ask(stream, question, [(partition, input)]).await?.pop().ok_or_else(interrupted)
    }

    async fn ask_shard<Q: Question>(&self, shard: usize, posed: &Arc<Posed<Q>>) -> Result<Vec<Result<Q::Answer>>> {
        let longest = if self.is_shared() { 2 * PATIENCE } else { Duration::MAX };
        let asking = self.unless_cut_off(Reason::Interrupted, self.ask_owner(shard, posed));
        tokio::time::timeout(longest, asking).await.unwrap_or_else(|_| Err(interrupted()))
    }

    async fn ask_owner<Q: Question>(&self, shard: usize, posed: &Arc<Posed<Q>>) -> Result<Vec<Result<Q::Answer>>> {
        let (started, mut roster) = (Instant::now(), self.catalog.roster.subscribe());
        loop {
            let tenure = roster.borrow_and_update().owner(shard).cloned();
            let answers = match &tenure {
                None => Err(Error::new(Reason::Unavailable, format!("shard {} has no owner yet", shard + 1))),
                Some(tenure) if tenure.member.id == self.me.id => self.answer(posed.clone()).await,
                Some(tenure) => {
                    let asking = self.ask_peer(&tenure.member, Q::KIND, encode(&**posed));
                    self.unless_dead(&tenure.member, asking).await.and_then(|json| decode_answers(&json?))
                }
            };
            let may_pass =
                |error: &Error| error.reason() == Reason::Unavailable || error.is_transient() && Q::IS_REPEATABLE;
            let has_time = self.is_shared() && started.elapsed() < PATIENCE && !self.stopping.is_cancelled();
            if !has_time || !answers.as_ref().is_err_and(may_pass) {
                return answers;
            }
            let pause = (started.elapsed() / 4).clamp(Duration::from_millis(5), Duration::from_millis(250));
            let _ = tokio::time::timeout(pause, roster.changed()).await;
        }
    }

    /// In a shard of this node.
    async fn answer<Q: Question>(&self, posed: Arc<Posed<Q>>) -> Result<Vec<Result<Q::Answer>>> {
        let (stream, Some((first, _))) = (&posed.stream, posed.inputs.first()) else { return Ok(Vec::new()) };
        let shard = self.shards.index_of(stream.id, *first);
        if Q::NEEDS_CATALOG {
            self.catalog.sync().await?;
        }
        let mut usages = Vec::new();
        if let Some(freshness) = posed.question.needs() {
            usages = self.usages(stream, posed.inputs.iter().map(|(index, _)| *index).collect(), freshness).await;
        }
        let answer_all = move |owner: &mut Owner, now| {
            let (Posed { question, stream, inputs }, mut usages) = (&*posed, usages.into_iter());
            let answer = |(index, input): &(u32, Q::Input)| {
                let usage = usages.next().unwrap_or(Ok(Usage::default()));
                question.answer(At { owner, now, stream, partition: &stream.partition(*index), usage }, input.clone())
            };
            inputs.iter().map(answer).collect()
        };
        let answers = self.shards.ask(shard, answer_all).await?;
        if Q::WAITS_FOR_MIRROR {
            let _ = tokio::time::timeout(PATIENCE / 4, crate::mirror::flush(self)).await;
        }
        Ok(answers)
    }

    pub(super) async fn answer_peer<Q: Question>(&self, json: &[u8]) -> Result<Vec<u8>> {
        let posed: Posed<Q> = serde_json::from_slice(json).map_err(unreadable)?;
        if !Q::OUTLIVES_STREAM {
            self.catalog.see(&posed.stream);
        }
        let sent =
            |answer: Result<Q::Answer>| answer.map_err(|error| (error.reason().name().into(), error.to_string()));
        Ok(encode(&self.answer(Arc::new(posed)).await?.into_iter().map(sent).collect::<Sent<_>>()))
    }

    pub(crate) async fn usages(
        &self,
        stream: &StreamInfo,
        partitions: Vec<u32>,
        freshness: Freshness,
    ) -> Vec<Result<Usage>> {
        let usage =
            |index| async move { self.log().usage(&stream.partition(index), freshness).await.map_err(from_log) };
        futures::stream::iter(partitions).map(usage).buffered(self.at_once()).collect().await
    }
}

fn encode(value: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(value).expect("plain fields")
}

fn unreadable(error: serde_json::Error) -> Error {
    Error::new(
        Reason::Unknown,
        format!("two nodes do not understand each other ({error}); run one release on all of them"),
    )
}

fn decode_answers<A: DeserializeOwned>(json: &[u8]) -> Result<Vec<Result<A>>> {
    let answers = serde_json::from_slice::<Sent<A>>(json).map_err(unreadable)?.into_iter();
    Ok(answers.map(|answer| answer.map_err(|(reason, text)| Error::new(Reason::named(&reason), text))).collect())
}
